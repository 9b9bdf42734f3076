"""The command line. Commands are imported only when run, so that `--help` is quick."""

import argparse
import importlib
import os
import sys

from kvmesh import options
from kvstore.errors import KVMeshError

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    "threads",
]


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="kvmesh", description="One prefix cache across a fleet of LLM replicas."
    )
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: str, help: str, flags: list[str]) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=help)
        added.set_defaults(run=run)
        options.add_flags(added, flags)
        return added

    demo = command("demo", "demo:demo", "start two replicas and measure what sharing saves", [])
    demo.add_argument("model", metavar="MODEL", nargs="?", default=DEMO_MODEL)
    serve = command(
        "serve",
        "commands:serve",
        "run replicas and a router on Ray until interrupted",
        ["replicas", "host", "port", "redis", *_ENGINE_FLAGS],
    )
    worker = command(
        "worker",
        "commands:worker",
        "run one replica as a plain process",
        ["redis", "replica_id", "host", "engine_port", "grpc_port", "gpu_share", *_ENGINE_FLAGS],
    )
    for takes_model in (serve, worker):
        takes_model.add_argument("model", metavar="MODEL", help="a hub name or a folder")
        takes_model.epilog = "Arguments after -- go to vLLM."
    command(
        "router", "commands:router", "run a router as a plain process", ["redis", "host", "port"]
    )
    status = command("status", "status:status", "show a fleet's replicas", ["url"])
    status.add_argument("--json", action="store_true", help="print JSON")
    return top


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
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
