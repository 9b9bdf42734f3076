"""The command line. Commands are imported only when run, so that `--help` is quick."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from kvmesh import options
from kvmesh.experiment.arguments import add_arguments as add_experiment_arguments
from kvmesh.simulate.arguments import add_arguments as add_simulate_arguments
from kvstore.errors import KVMeshError

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SOURCE = "a folder, or a name on the Hugging Face hub"
_ROUTER_FLAGS = [
    "host",
    "port",
    "redis",
    "fleet",
    "state_dir",
    "max_held",
    "request_log",
    "record_blocks",
    "tls_cert",
    "tls_key",
]
_WORKER_FLAGS = ["redis", "fleet", "replica_id", "host", "engine_port", "grpc_port", "gpu_share"]
_ENGINE_FLAGS = [
    "engine",
    "served_model_name",
    "cache",
    "enable_lora",
    "max_lora_rank",
    "dtype",
    "max_model_len",
    "host_cache",
    "device_cache",
    "disk_dir",
    "disk_cache",
    "threads",
    "verify_share",
    "audit_log",
]


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="kvmesh", description="One prefix cache across a fleet of LLM replicas."
    )
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    _add_fleet_commands(commands)
    _add_admin_commands(commands)
    add_simulate_arguments(
        _command(
            commands, "simulate", "simulate.command:simulate", "replay a trace on a simulated fleet"
        )
    )
    add_experiment_arguments(
        _command(
            commands,
            "experiment",
            "experiment.command:experiment",
            "measure what the cache saves a live fleet",
            ["url"],
        )
    )
    return top


def _add_fleet_commands(commands: Any) -> None:
    demo = _command(commands, "demo", "demo:demo", "measure what sharing saves, on two replicas")
    demo.add_argument("model", metavar="MODEL", nargs="?", default=DEMO_MODEL)
    serve = _command(
        commands,
        "serve",
        "commands:serve",
        "run replicas and a router on Ray until interrupted",
        ["replicas", "ray", "gpu_share", *_ROUTER_FLAGS, *_ENGINE_FLAGS],
    )
    worker = _command(
        commands,
        "worker",
        "commands:worker",
        "run one replica as a plain process",
        [*_WORKER_FLAGS, *_ENGINE_FLAGS],
    )
    for takes_model in (serve, worker):
        takes_model.add_argument("model", metavar="MODEL", help=_SOURCE)
        takes_model.epilog = "Arguments after -- go to vLLM."
    _command(
        commands, "router", "commands:router", "run a router as a plain process", _ROUTER_FLAGS
    )
    node = _command(
        commands,
        "node",
        "commands:node",
        "run a node of a Ray cluster",
        ["ray", "host", "ray_port"],
    )
    role = node.add_mutually_exclusive_group()
    role.add_argument("--head", action="store_true", help="start a cluster, with this as its head")
    role.add_argument(
        "--drain", action="store_true", help="drain the replicas of a node that is about to stop"
    )
    node.epilog = "Arguments after -- go to `ray start`."


def _add_admin_commands(commands: Any) -> None:
    def admin(
        under: Any, name: str, run: str, help: str, flags: Sequence[str] = ()
    ) -> argparse.ArgumentParser:
        added = _command(under, name, run, help, ["url", *flags])
        added.add_argument("--json", action="store_true", help="print JSON")
        return added

    def group(name: str, help: str) -> Any:
        return commands.add_parser(name, help=help).add_subparsers(required=True, metavar="ACTION")

    admin(commands, "status", "status:status", "show a fleet's replicas")
    scale = admin(commands, "scale", "admin:scale", "add replicas, or drain and remove some")
    scale.add_argument("count", metavar="N", help="how many there are to be")
    doctor = admin(
        commands,
        "doctor",
        "doctor.command:doctor",
        "find what makes sharing slow or impossible, in a fleet or else on this machine",
        ["redis", "replicas", "host_cache"],
    )
    doctor.add_argument("model", metavar="MODEL", nargs="?", help="check that this one can share")
    doctor.add_argument("--machine", action="store_true", help="check this machine, not a fleet")
    admin(commands, "verify", "admin:verify", "check cached KV by recomputing it")
    explain = admin(commands, "explain", "explain:explain", "say what is cached for a request")
    explain.add_argument("request", metavar="REQUEST.json", help="an OpenAI request")
    explain.add_argument("other", metavar="OTHER.json", nargs="?", help="one to compare it with")
    explain.add_argument(
        "--tenant", action="append", help="as this tenant; give it twice for one for each request"
    )
    purge = admin(commands, "purge", "admin:purge", "erase cached blocks for good")
    purge.add_argument("--tenant", help="only this tenant's")
    sharing = admin(commands, "sharing", "admin:sharing", "switch fetching and publishing")
    sharing.add_argument("state", choices=["on", "off"])
    sharing.add_argument("--tenant", help="only for this tenant")
    sharing.add_argument("--replica", metavar="ID", help="only for this replica")

    adapters = group("adapter", "load, list, roll back, unload or stage LoRA adapters")
    load = admin(adapters, "load", "admin:load_adapter", "load or update an adapter, fleet-wide")
    rollback = admin(adapters, "rollback", "admin:roll_back_adapter", "go back one version")
    unload = admin(adapters, "unload", "admin:unload_adapter", "remove an adapter")
    admin(adapters, "list", "admin:list_adapters", "show the adapters")
    stage = _command(
        adapters,
        "stage",
        "admin:stage_adapter",
        "print a path for your own vLLM to load",
        ["state_dir"],
    )
    for takes_name in (load, rollback, unload):
        takes_name.add_argument("name", metavar="NAME")
    limit = load.add_mutually_exclusive_group()
    limit.add_argument("--tenant", action="append", help="only for this tenant; may be repeated")
    limit.add_argument(
        "--all-tenants", dest="tenant", action="store_const", const=[], help="lift an earlier limit"
    )
    load.add_argument("--base-model", help="which model it adapts, if the fleet has several")

    weights = group("weights", "update the base model's weights")
    update = admin(weights, "update", "admin:update_weights", "replace the replicas one by one")
    for takes_source in (load, stage, update):
        takes_source.add_argument("source", metavar="SOURCE", help=_SOURCE)

    keys = group("key", "add, list or revoke tenants' API keys")
    admin(keys, "add", "admin:add_key", "make a key").add_argument("tenant", metavar="TENANT")
    admin(keys, "list", "admin:list_keys", "show the keys' ids")
    admin(keys, "revoke", "admin:revoke_key", "revoke a key").add_argument("id", metavar="ID")


def _command(
    under: Any, name: str, run: str, help: str, flags: Sequence[str] = ()
) -> argparse.ArgumentParser:
    added: argparse.ArgumentParser = under.add_parser(name, help=help, description=help)
    added.set_defaults(run=run)
    options.add_flags(added, flags)
    return added


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    arguments = sys.argv[1:]
    own = arguments.index("--") if "--" in arguments else len(arguments)
    flags = parser().parse_args(arguments[:own])
    flags.engine_arguments = tuple(arguments[own + 1 :])
    module, function = flags.run.split(":")
    try:
        settings = options.resolve(flags)
        getattr(importlib.import_module(f"kvmesh.{module}"), function)(settings)
    except KVMeshError as error:
        sys.exit(f"kvmesh: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
