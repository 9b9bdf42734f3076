"""What measuring adds to the quickest TTFT there is: a local hit's.

Two routers serve one replica in turns. One measures, with block ids and a request log, and the
other has that taken out. The difference is within the model's noise, and the replica's share is
the same for both, so the measuring code is also timed by itself.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import msgspec
from measure import median_ms, paired_ratio, report, timed

from kvmesh.client import FleetClient
from kvstore.activity import Progress
from kvstore.audit_log import AuditLog
from kvstore.children import child_process
from kvstore.line_log import LineLog
from kvstore.pool import Label
from kvstore.prefix import Origin, Prefix
from kvstore.stubs.kvmesh_pb2 import Card, Description, Ending, Report, Status, Vocabulary
from kvstore.tiers import Pinned
from router.observe.journal import Journal
from router.observe.journey import Journey, Shape
from router.observe.record import Record
from router.placement import Booking
from router.policy import Prediction
from router.prompts import Prompter
from router.replica import Replica
from router.settings import RouterSettings
from router.ticket import Sighting
from testbed.fleets import Fleet
from testbed.models import REAL_MODEL, random_prompt
from testbed.stores import BLOCK, IDENTITY, chain_of

TOKENS = 514
UNMEASURED_ROUTER = """
from kvmesh import cli
from router import relay
from router.observe.journal import Journal
from router.observe.journey import Journey

Journal.begin = Journal.end = Journal.on_status = Journey.book = lambda *arguments: None
relay.has_output, relay.outcome_of = bool, lambda events: "ok"
cli.main()
"""


async def first_tokens(urls, model, pairs):
    body = {"model": model, "prompt": random_prompt(TOKENS, 0), "max_tokens": 1}
    async with FleetClient(urls[0]) as measured, FleetClient(urls[1]) as unmeasured:
        times = {measured: [], unmeasured: []}
        for turn in range(pairs + 5):
            for client in (measured, unmeasured)[:: 1 if turn % 2 else -1]:
                times[client].append((await client.timed_completion(body)).ttft)
                await asyncio.sleep(0.01)
    return times[measured][5:], times[unmeasured][5:]


def replicas_share(folder):
    """Seconds for one request's reports and its line in the audit log."""
    chain, blocks = chain_of(TOKENS // BLOCK), TOKENS // BLOCK
    audit = AuditLog(LineLog(str(folder / "audit"), Counter()), "a", IDENTITY, [])

    def measure():
        progress = Progress("0" * 32, TOKENS, local_tokens=blocks * BLOCK)
        prefix = Prefix(Pinned([], []), chain.keys, Label(), [Origin(blocks, "host")])
        prefix.note_search(progress, BLOCK)
        prefix.note_load(progress, 0, blocks, BLOCK)
        progress.report(time.monotonic())
        progress.ending()
        audit.hit(progress, chain)

    seconds = statistics.median(timed(measure) for _ in range(2000))
    audit.close()
    return seconds


async def routers_share(folder):
    """Seconds for one request before its first token, and after its answer."""
    options = {"request_log": str(folder / "timed"), "record_blocks": True}
    journal = Journal(RouterSettings(redis_url="", state_dir=folder, **options))
    described = Description(identity=msgspec.json.encode(IDENTITY))
    replica = Replica(Card(), described, Prompter(Vocabulary()), Status())
    found = {replica: Sighting(chain_of(TOKENS // BLOCK).keys, TOKENS)}
    booking, before, after = Booking(replica, Prediction(0, 0, 0), TOKENS), [], []
    for number in range(2000):
        name = f"{number:032}"
        reported = Report(request=name, prompt_tokens=TOKENS, local_tokens=512)
        status = Status(reports=[reported], endings=[Ending(request=name)])
        started = time.perf_counter()
        journal.metrics.arrivals.labels("/v1/completions").inc()
        record = Record(id=name, time=time.time(), tenant="", model="", status=200)
        journal.begin(journey := Journey(record, time.monotonic(), Shape.of({})))
        journey.book(booking, found)
        journey.sent = time.monotonic()
        answered = time.perf_counter()
        journal.end(journey)
        journal.on_status(replica, status)
        before.append(answered - started)
        after.append(time.perf_counter() - answered)
    journal.close()
    return statistics.median(before), statistics.median(after)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--pairs", type=int, default=160)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with Fleet() as fleet, Fleet() as bare:
        logs = Path(fleet.enter_context(tempfile.TemporaryDirectory()))
        fleet.start_router("--record-blocks", "--request-log", logs / "requests")
        flags = ["--engine", "transformers", "--host-cache", "128MiB", "--verify-share", 0]
        fleet.start_worker("a", arguments.model, *flags, "--audit-log", logs / "audit")
        fleet.wait_ready("a")
        command = [sys.executable, "-c", UNMEASURED_ROUTER, "router", "--port", str(bare.port)]
        bare.enter_context(child_process(command, 30, env=fleet.environment))
        bare.wait_ready("a")
        measured, unmeasured = asyncio.run(
            first_tokens([fleet.url, bare.url], fleet.model, arguments.pairs)
        )
        shares = [*asyncio.run(routers_share(logs)), replicas_share(logs)]
    names = ["the router's code before the token", "after the answer", "the replica's code"]
    rows = [
        [f"TTFT of a local hit of {TOKENS} tokens, unmeasured", median_ms(unmeasured), ""],
        ["with a router that measures", paired_ratio(measured, unmeasured), "< 1.01x"],
        *(
            [name, f"{1e6 * share:.0f} µs, {share / statistics.median(unmeasured):.3%}", ""]
            for name, share in zip(names, shares, strict=True)
        ),
    ]
    report(rows, arguments.json)


if __name__ == "__main__":
    main()
