"""From replicas' reports to records and metrics, with no engine."""

import asyncio
import json
import time
import uuid

import msgspec
import pytest
from prometheus_client import generate_latest

from kvstore.keys import BlockChain
from kvstore.stubs.kvmesh_pb2 import Card, Costs, Description, Ending, Report, Status, Vocabulary
from router.observe import journal as journal_module
from router.observe.compare import compare_tokens
from router.observe.events import has_output, outcome_of
from router.observe.journal import Journal
from router.observe.journey import Journey, Shape
from router.observe.metrics import OTHER, RequestMetrics
from router.observe.prefixes import History, OpaqueIds
from router.observe.record import Record
from router.placement import Booking
from router.policy import Prediction
from router.prompts import Prompter
from router.replica import Replica
from router.settings import RouterSettings
from router.ticket import Sighting
from testbed.metrics import Scrape
from testbed.stores import IDENTITY, chain_of


def replica_named(name):
    description = Description(model="model", identity=msgspec.json.encode(IDENTITY))
    status = Status(
        costs=Costs(a=1, b=1 / 1024), tiers=[Status.Tier(name="host", free=64)], peers=1
    )
    return Replica(Card(replica=name), description, Prompter(Vocabulary()), status)


class Bench:
    def __init__(self, **settings):
        self.journal = Journal(RouterSettings(redis_url="", state_dir=None, **settings))
        self.replica = replica_named("a")

    def begin(self, keys=(), waited=0.0, ago=0.0, shares=True):
        record = Record(id=uuid.uuid4().hex, tenant="acme", model="model", base_model="model")
        self.journal.begin(
            journey := Journey(record, time.monotonic() - ago, Shape(), shares=shares)
        )
        self.book(journey, self.replica, keys, waited)
        return journey

    def book(self, journey, replica, keys=(), waited=0.0):
        journey.book(Booking(replica, Prediction(0, 0, 0), 0, waited), {replica: Sighting(keys, 0)})
        journey.sent = time.monotonic()

    def report(self, journey, replica=None, **fields):
        name = journey.record.id
        status = Status(reports=[Report(request=name, **fields)], endings=[Ending(request=name)])
        self.journal.on_status(replica or self.replica, status)

    async def finish(self, journey, **report):
        """The answer comes first, as it mostly does."""
        journey.record.status, journey.record.outcome = 200, "ok"
        self.journal.end(journey)
        self.report(journey, journey.replica, **report)
        return (await self.journal.get([journey.record.id]))[0]


def scraped(metrics):
    return Scrape(generate_latest(metrics.registry).decode())


async def test_the_three_rates_of_ninety_short_hits_and_ten_long_misses():
    bench = Bench()
    for tokens, reused in [(128, 16)] * 90 + [(8192, 0)] * 10:
        await bench.finish(bench.begin(), prompt_tokens=tokens, local_tokens=reused)
    total = scraped(bench.journal.metrics).total
    rates = [
        total("hit_requests_total") / total("requests_total"),
        total("reused_tokens_total") / total("prompt_tokens_total"),
        total("saved_work_seconds_total") / total("work_seconds_total"),
    ]
    assert "{:.2%} {:.2%} {:.3%}".format(*rates) == "90.00% 1.54% 0.344%"
    assert list(bench.journal.savings.rates().values()) == pytest.approx(rates)
    assert total("ttft_seconds_count", prompt_tokens="0-511", result="hit") == 90
    assert total("prefill_seconds_count", prompt_tokens="8192-32767", result="miss") == 10


@pytest.mark.parametrize(("away", "prefill", "delivery"), [(0.1, 40, 30), (0.06, 30, 0)])
async def test_the_parts_add_up_whenever_the_engine_noted_its_token(away, prefill, delivery):
    bench = Bench()
    journey = bench.begin(waited=0.5, ago=0.7)
    journey.sent = journey.started + 0.7
    journey.first_output = journey.sent + away
    record = await bench.finish(journey, queue_ms=20, transfer_ms=10, prefill_ms=40)
    parts = {"retry": 0, "routing": 200, "queue": 520, "transfer": 10}
    assert record.parts() == pytest.approx(
        parts | {"prefill": prefill, "delivery": delivery}, abs=1e-3
    )
    assert sum(record.parts().values()) == pytest.approx(record.ttft_ms)


async def test_a_failed_attempt_is_time_lost_and_counts_no_tokens():
    bench = Bench()
    journey = bench.begin(ago=2)
    bench.report(journey, prompt_tokens=100, local_tokens=96)
    journey.start_again()
    bench.book(journey, replica_named("b"))
    bench.report(journey, prompt_tokens=100, local_tokens=96)
    record = await bench.finish(journey, prompt_tokens=100)
    assert (record.replica, record.prompt_tokens, record.local_tokens) == ("b", 100, 0)
    assert record.retry_ms >= 2000
    assert sum(record.parts().values()) == pytest.approx(record.ttft_ms)


async def test_a_miss_is_an_eviction_only_if_the_prefix_had_been_computed_by_then():
    bench, keys = Bench(), chain_of(8).keys
    first, beside = bench.begin(keys[:4]), bench.begin(keys)
    assert (await bench.finish(first, prompt_tokens=65, prefill_ms=3)).evicted_tokens == 0
    await asyncio.sleep(0.02)
    later = await bench.finish(bench.begin(keys), prompt_tokens=129, local_tokens=16)
    assert later.evicted_tokens == 48
    assert (await bench.finish(beside, prompt_tokens=129)).evicted_tokens == 0
    failed = await bench.finish(bench.begin(keys[:4]), prompt_tokens=65, recomputed_tokens=64)
    assert (failed.recomputed_tokens, failed.evicted_tokens) == (64, 0)


@pytest.mark.parametrize(
    ("listed", "shares", "waited", "declined"),
    [(4, True, 0, 64), (None, True, 0, 64), (0, False, 0, 64), (0, True, 0, 0), (4, True, 5, 0)],
    ids=["peer unreachable", "Redis away", "sharing off", "evicted", "evicted while it waited"],
)
async def test_what_a_peer_still_holds_was_not_evicted(listed, shares, waited, declined):
    bench, keys, peer = Bench(), chain_of(4).keys, replica_named("b")
    bench.journal.history.add(keys, 0)
    peer.sent.insert(keys)
    journey = bench.begin(keys, waited, shares=shares)
    journey.found[peer] = Sighting(keys, 65, listed, known=listed or 0)
    record = await bench.finish(journey, prompt_tokens=65)
    assert (record.declined_tokens, record.evicted_tokens) == (declined, 64 - declined)


def test_history_mistakes_no_new_prompt_for_an_old_one():
    history = History()
    for seed in range(50):
        history.add(chain_of(512, seed).keys, time.monotonic())
    now = time.monotonic()
    assert history.seen(chain_of(600, 49).keys, now) == 512
    assert {history.seen(chain_of(512, seed).keys, now) for seed in range(50, 100)} == {0}


async def test_a_request_whose_report_never_comes_is_recorded_outside_the_rates(monkeypatch):
    monkeypatch.setattr(journal_module, "_REPORT_WAIT_SECONDS", 0.01)
    bench = Bench()
    (journey := bench.begin()).record.status = 200
    bench.journal.end(journey)
    await bench.journal.settled()
    total = scraped(bench.journal.metrics).total
    assert (total("outcomes_total", outcome="cancelled"), total("requests_total")) == (1, 0)


async def test_storage_is_bounded_in_records_and_in_block_ids(monkeypatch):
    monkeypatch.setattr(journal_module, "KEPT", 5)
    monkeypatch.setattr(journal_module, "_KEPT_BLOCK_IDS", 20)
    bench = Bench(record_blocks=True)
    for blocks, kept in ((4, 5), (40, 2)):
        for _ in range(9):
            last = await bench.finish(bench.begin(chain_of(blocks).keys))
        assert (len(latest := bench.journal.latest(99)), latest[0]) == (kept, last)


def test_labels_stay_bounded_and_sums_stay_right():
    now = 0
    metrics = RequestMetrics(lambda: now)

    def observe(tenant, adapter):
        times = {f"{part}_ms": 1.0 for part in ("queue", "transfer", "prefill", "ttft")}
        names = {"tenant": tenant, "model": adapter, "adapter": adapter}
        metrics.observe(Record(id="", prompt_tokens=10, outcome="ok", **names, **times))

    for number in range(3000):
        observe(f"tenant {number}", f"adapter {number % 1000}")
    scrape = scraped(metrics)
    assert len(scrape.samples) < 3000
    assert (
        scrape.total("prompt_tokens_total") == 30_000 > scrape.total("requests_total", tenant=OTHER)
    )
    now += 7200
    observe("newcomer", "new")
    assert scraped(metrics).total("requests_total", tenant="newcomer", adapter="new") == 1
    assert len(scraped(metrics).samples) == len(scrape.samples)


def test_ids_cannot_be_worked_out_without_the_secret():
    keys = BlockChain(IDENTITY, list(range(300))).keys
    ids = [OpaqueIds(secret) for secret in ("one", "one", "other", "", "")]
    groups = [each.group(keys, 16) for each in ids]
    blocks = [tuple(each.blocks(keys, 16)[1]) for each in ids]
    for found in (groups, blocks):
        assert (found[0], len(set(found))) == (found[1], 4)
    assert not any(groups[0] in key.hex() for key in keys)


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def chunk(**delta):
    return event(choices=[{"index": 0, "delta": delta}])


@pytest.mark.parametrize(
    ("opening", "output"),
    [
        (event(choices=[{"text": ""}]), event(choices=[{"text": ""}, {"text": "a"}])),
        (chunk(role="assistant", content=""), chunk(content="a")),
        (chunk(content=None, tool_calls=[]), chunk(tool_calls=[{"function": {"name": "f"}}])),
        (b": ping\n\ndata: [DONE]\n\ndata: 3\n\n", chunk(reasoning="hm")),
        (event(choices=[], usage={}), chunk(reasoning_content="hm")),
        (
            event(type="response.created", response={"text": {}, "reasoning": {"effort": "low"}})
            + event(type="response.output_item.added", item={"type": "message"})
            + event(type="response.content_part.added", part={"text": ""}),
            b"event: response.output_text.delta\n" + event(delta="a"),
        ),
        (event(delta=""), event(type="response.output_item.added", item={"type": "function_call"})),
        (
            event(type="message_start", message={"content": []})
            + event(type="content_block_start", content_block={"type": "text", "text": ""}),
            event(type="content_block_delta", delta={"type": "thinking_delta", "thinking": "hm"}),
        ),
        (event(delta={"stop_reason": "end_turn"}), event(content_block={"type": "tool_use"})),
    ],
)
def test_the_first_token_is_the_first_content_reasoning_or_tool_call(opening, output):
    assert (has_output(opening), has_output(opening + output)) == (False, True)


def test_a_streams_last_events_give_its_outcome():
    done = b"data: [DONE]\n\n"
    assert outcome_of(chunk(content='\ndata: {"error"\ndata: [DONE]\n')) is None
    assert outcome_of(chunk(content="a") + done) == "ok"
    assert outcome_of(event(error={"code": 400}) + done) == "refused"
    assert outcome_of(event(error={"code": 500}) + done) == "failed"


def test_lost_tokens_are_those_in_both_requests_behind_the_difference():
    rules, question = list(range(1000, 1500)), list(range(2000, 2040))
    one, other = [1] * 20 + [7] + rules + [5], [1] * 20 + [8, 9] + rules + question
    found = compare_tokens(one, other, 16, str)
    first = found["first_difference"]
    assert (found["shareable_tokens"], first["position"], first["token_ids"]) == (16, 20, [7, 8])
    assert (first["tokens_behind"], first["lost_tokens"]) == (542, 500)
    same = compare_tokens(rules[:32], rules[:32], 16, str)
    assert (same["shareable_tokens"], same["first_difference"]) == (16, None)
