"""From the command's flags to its table."""

import asyncio
import json
import math
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import msgspec

from kvmesh import options
from kvmesh.client import FleetClient
from kvmesh.experiment.report import check_destination, write_report
from kvmesh.experiment.simulated import simulate_arms
from kvmesh.experiment.summary import summarise
from kvmesh.flags import number, whole
from kvmesh.simulate.arguments import POLICIES
from kvmesh.simulate.profile import RECORDS_PATH, Profile, profile_of_fleet, read_profile
from kvmesh.simulate.run import SLO_SHARE, Setup, capacity, simulate_policy
from kvmesh.simulate.tokenising import tokeniser
from kvmesh.simulate.trace import Request, read_trace, write_file
from kvmesh.tables import table
from kvstore.errors import KVMeshError

_MAX_TOKENS = 1 << 40


def simulate(settings: Namespace) -> None:
    profile = _profile(settings)
    size = settings.block_size and whole("--block-size", settings.block_size, 1, 1 << 20)
    path, page = Path(settings.trace), settings.report and Path(settings.report)
    if page:
        check_destination(page, path, settings.profile, settings.save_profile, settings.save_trace)
    trace = read_trace(path, size, tokeniser(settings.tokenizer), keep_bodies=bool(page))
    setup = Setup(
        block_size=trace.block_size,
        replicas=whole("--replicas", settings.fleet_size, 1, 4096),
        speedup=number("--speedup", settings.speedup, 1e-6, 1e9),
        profile=profile,
        baselines_share=settings.baselines_share,
        routers=whole("--routers", settings.routers, 1, 256),
        prediction_error=number("--prediction-error", settings.prediction_error, 0, 0.99),
        slo_seconds=number("--slo-ms", settings.slo_ms, 1e-3, 1e9) / 1e3,
    )
    if settings.save_trace:
        trace.save(Path(settings.save_trace))
    if settings.save_profile:
        write_file(Path(settings.save_profile), msgspec.json.format(msgspec.json.encode(profile)))
    requests = trace.requests()
    policies = {
        name: _run(requests, name, setup, settings.capacity)
        for name in dict.fromkeys(settings.policies or POLICIES)
    }
    report = {
        "simulated": True,
        "requests": len(requests),
        "setup": msgspec.to_builtins(setup),
        "policies": policies,
    }
    print(json.dumps(report, indent=2) if settings.json else _text(policies, setup, len(requests)))
    if page:
        run = simulate_arms(path.name, requests, next(iter(policies)), setup)
        print(write_report(summarise(run), page), file=sys.stderr)


def _run(requests: list[Request], name: str, setup: Setup, search: bool) -> dict[str, Any]:
    if sys.stderr.isatty():
        print(f"Simulating {name}...", file=sys.stderr)
    result = simulate_policy(requests, name, setup)
    if search:
        speedup, seconds = (
            capacity(requests, name, setup, result["within_slo"]),
            requests[-1].arrival,
        )
        bounded = speedup < math.inf and seconds > 0
        rate = len(requests) * speedup / seconds if bounded else None
        result["capacity"] = {"speedup": speedup if bounded else None, "requests_per_second": rate}
    return result


def _text(policies: dict[str, dict[str, Any]], setup: Setup, requests: int) -> str:
    slo, profile = f"{1e3 * setup.slo_seconds:,.0f} ms", setup.profile
    header = [
        "policy",
        "mean",
        "p50",
        "p99",
        "max",
        "per token",
        "reuse",
        f"within {slo}",
        "refused",
    ]
    rows = []
    for name, result in policies.items():
        row = [name, *(f"{result['ttft_ms'][key]:,.0f}" for key in header[1:5])]
        row += [f"{result['tpot_ms']['mean']:.1f}", f"{result['token_reuse']:.1%}"]
        row += [f"{result['within_slo']:.1%}", result["refused"]]
        if searched := result.get("capacity"):
            rate = searched["requests_per_second"]
            row.append(
                "not reached" if rate is None else f"{rate:.3g}/s ({searched['speedup']:.3g}x)"
            )
        rows.append(row)
    searched = len(rows[0]) > len(header)
    others = "kvmesh's store" if setup.baselines_share else "local LRU caches"
    return (
        f"Simulated: {requests:,} requests at {setup.speedup:g}x on {setup.replicas} replicas of "
        f"{profile.name},\neach with {profile.engine_tokens:,} tokens in the engine, "
        f"{profile.host_tokens:,} in host memory and {profile.disk_tokens:,} on disk.\n"
        f"Times are to the first token, in ms. Rules other than kvmesh have {others}.\n\n"
        f"{table(header + ['capacity'] * searched, rows)}\n\n"
        + ("Capacity is" if searched else "--capacity finds")
        + f" the most traffic that keeps {SLO_SHARE:.0%} of requests within {slo}."
    )


def _profile(settings: Namespace) -> Profile:
    async def measured() -> Profile:
        async with FleetClient(settings.profile, settings.admin_key) as client:
            replicas = (await client.ask("/admin/replicas"))["replicas"]
            return profile_of_fleet(replicas, (await client.ask(RECORDS_PATH))["records"])

    if not settings.profile:
        profile = Profile()
    elif "://" in settings.profile:
        profile = asyncio.run(measured())
    else:
        profile = read_profile(Path(settings.profile))
    changes: dict[str, float] = {}
    for name, least in (("engine_tokens", 1), ("host_tokens", 0), ("disk_tokens", 0)):
        if (text := getattr(settings, name)) is not None:
            changes[name] = whole(f"--{name.replace('_', '-')}", text, least, _MAX_TOKENS)
    if settings.link is not None:
        if not profile.token_bytes:
            raise KVMeshError("--link needs token_bytes: save the profile, and fill that in.")
        changes["fetch"] = profile.token_bytes / _link(settings.link)
    return msgspec.structs.replace(profile, **changes)


def _link(text: str) -> int:
    try:
        if speed := options.size(text.removesuffix("/s")):
            return speed
    except ValueError:
        pass
    raise KVMeshError(f"--link must be bytes a second, such as 25GB, not {text!r}.")
