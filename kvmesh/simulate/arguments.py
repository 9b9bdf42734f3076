"""The command's flags. This is imported for `--help`, so it imports nothing heavy."""

import argparse

POLICIES = (
    "kvmesh",
    "round-robin",
    "least-loaded",
    "sglang",
    "llm-d",
    "dynamo",
    "dynamo-tuned",
    "lmetric",
    "conductor",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "trace",
        metavar="TRACE",
        help="JSON Lines: a Mooncake trace, OpenAI requests or a --request-log",
    )
    add("--replicas", dest="fleet_size", metavar="N", default="8", help="(default: 8)")
    add("--speedup", metavar="X", default="1", help="replay the trace X times as fast")
    add(
        "--policy",
        dest="policies",
        action="append",
        choices=POLICIES,
        metavar="NAME",
        help=f"one of {', '.join(POLICIES)}; may be repeated (default: all)",
    )
    add("--baselines-share", action="store_true", help="give the other rules kvmesh's store")
    add("--slo-ms", metavar="MS", default="2000", help="the TTFT to keep under (default: 2000)")
    add(
        "--capacity",
        action="store_true",
        help="also search for the most traffic that keeps 90%% of requests within the SLO",
    )
    add("--json", action="store_true", help="print JSON")
    add(
        "--report",
        metavar="FILE",
        help="also simulate `kvmesh experiment` under the first policy, and write its HTML report",
    )

    add = parser.add_argument_group("hardware (default: an 8B model on H100s)").add_argument
    add("--profile", metavar="FILE|URL", help="a saved profile, or a live router to measure")
    add("--save-profile", metavar="FILE", help="write the profile that is used")
    add("--engine-tokens", metavar="N", help="each engine's KV memory, such as 400k")
    add("--host-tokens", metavar="N", help="each replica's host tier, such as 1M")
    add("--disk-tokens", metavar="N", help="each replica's disk tier (default: none)")
    add("--link", metavar="SIZE", help="bytes a second between replicas, such as 25GB")
    add(
        "--routers",
        metavar="N",
        default="1",
        help="kvmesh routers that share the traffic (default: 1)",
    )
    add(
        "--prediction-error",
        metavar="SHARE",
        default="0",
        help="tell kvmesh's router every cost wrongly by this much, such as 0.3",
    )

    add = parser.add_argument_group("traces").add_argument
    add("--block-size", metavar="N", help="tokens for each hash id (default: 512; 64 for a log)")
    add("--tokenizer", metavar="MODEL", help="for a log's text (default: four bytes a token)")
    add("--save-trace", metavar="FILE", help="write the requests as a trace with no prompts")
