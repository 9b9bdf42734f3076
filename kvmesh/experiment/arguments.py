"""The command's flags. This is imported for `--help`, so it imports nothing heavy."""

import argparse

ARMS = {
    "off": "cache off",
    "cold": "cache on, cold",
    "warm": "cache on, warm",
    "local": "local caches only",
}
BUILT_IN = ("multi-turn", "rag", "agent")
WARM_UP_SHARE = 0.25
TIMEOUT_SECONDS = 60
BUILT_IN_SECONDS, BUILT_IN_LOAD = 40, 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "If no router is at the default address, it starts the demo fleet. It needs "
        "KVMESH_ADMIN_KEY where the fleet has one, and sends as the tenant of KVMESH_API_KEY "
        "if that is set."
    )
    add = parser.add_argument
    add(
        "trace",
        metavar="TRACE",
        nargs="?",
        default=BUILT_IN[0],
        help="JSON Lines (a Mooncake trace, OpenAI requests or a --request-log), or a built-in "
        f"workload: {', '.join(BUILT_IN)} (default: {BUILT_IN[0]})",
    )
    add("--model", help="the model or adapter for requests that name none that is served")
    add(
        "--arms",
        metavar="LIST",
        default="off,cold,warm",
        help="add local for local caches only (default: off,cold,warm)",
    )
    add(
        "--timeout",
        metavar="SECONDS",
        default=str(TIMEOUT_SECONDS),
        help=f"the longest wait for a token (default: {TIMEOUT_SECONDS})",
    )
    add("--report", metavar="FILE", help="the HTML report; its JSON is written beside it")
    add("--json", action="store_true", help="print JSON")

    group = parser.add_argument_group("the workload")
    add = group.add_argument
    add("--requests", metavar="N", help="measure at most N requests in each arm")
    add(
        "--seconds",
        metavar="S",
        help=f"measure for S seconds in each arm (default: a whole file, else {BUILT_IN_SECONDS})",
    )
    add(
        "--warm-up",
        metavar="SHARE",
        default=str(WARM_UP_SHARE),
        help=f"the earliest part of the traffic, which only warms (default: {WARM_UP_SHARE})",
    )
    add("--scale", metavar="X", help="make requests X times shorter (default: as the model needs)")
    pace = group.add_mutually_exclusive_group().add_argument
    pace("--speedup", metavar="X", help="replay a file X times as fast")
    pace(
        "--load",
        metavar="SHARE",
        help="or at the pace that keeps the replicas this busy prefilling with the cache off "
        f"(default for a built-in workload: {BUILT_IN_LOAD})",
    )
    add("--block-size", metavar="N", help="tokens for each of a trace's hash ids (default: 512)")
    add("--seed", metavar="N", default="0", help="of a built-in workload (default: 0)")
