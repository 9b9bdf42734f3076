"""The router's decisions, on a clock that the test moves. A token takes a millisecond."""

import itertools
from collections import Counter

import pytest

from kvstore.stubs.kvmesh_pb2 import Costs, Report, Status
from router.dispatch import Dispatcher
from router.outlook import Outlook
from router.ticket import Sighting, Ticket

BLOCK = 10


class Bench:
    def __init__(self, replicas=2, max_held=256, seed=0, engine_blocks=0, shortest_first=False):
        self.now, self.sent, self._ids = 0.0, [], itertools.count()
        self.dispatcher = Dispatcher(lambda: self.now, max_held, seed)
        self.replicas = [
            Outlook(
                self.status(),
                namespace=b"",
                block_size=BLOCK,
                engine_blocks=engine_blocks,
                shortest_first=shortest_first,
                step_tokens=100,
                clock=lambda: self.now,
            )
            for _ in range(replicas)
        ]
        for replica in self.replicas:
            replica.ready = True

    @staticmethod
    def status(peers=0, load=0.0, **fields):
        costs = Costs(a=1e-3, fetch=1e-5, load=load)
        return Status(tiers=[Status.Tier(free=1000)], costs=costs, peers=peers, **fields)

    def report(self, replica, **fields):
        self.replicas[replica].update(self.status(**fields))

    def submit(self, tokens, stored=(), prefix=None, tenant="", adapter="", on_device=(), **fields):
        name = str(next(self._ids))
        keys = [f"{prefix or name}/{block}".encode() for block in range((tokens - 1) // BLOCK)]
        places = itertools.zip_longest(self.replicas, stored, on_device, fillvalue=0)
        sightings = {r: Sighting(keys, tokens, held, device) for r, held, device in places}
        allowed = fields.get("allowed", lambda replica: replica.ready)
        ticket = Ticket(name, tenant, adapter, sightings, allowed, lambda: self.sent.append(ticket))
        self.dispatcher.submit(ticket)
        return ticket

    def where(self, ticket):
        while ticket.held:
            self.now = self.dispatcher.wake_at
            assert self.now < 60
            self.dispatcher.advance()
        return self.replicas.index(ticket.replica)

    def answer(self, ticket):
        """It is computed in the time that was predicted, and ends."""
        self.where(ticket)
        self.now += ticket.prediction.ttft
        self.dispatcher.finish(ticket, answered=True)
        ticket.replica.update(
            self.status(ticket.replica.status.peers, reports=[Report(request=ticket.id)])
        )


def test_a_short_queue_beats_a_cache_behind_a_long_one():
    bench = Bench()
    bench.report(0, queue={"other": 0.6})
    bench.report(1, queue={"other": 0.02})
    ticket = bench.submit(200, stored=[16])
    assert bench.where(ticket) == 1
    assert bench.now + ticket.prediction.ttft == pytest.approx(0.22, abs=0.002)


def test_the_cache_wins_between_equal_queues():
    bench = Bench()
    assert bench.where(bench.submit(200, stored=[0, 16])) == 1


def test_a_queue_hides_most_of_a_tenfold_cut_in_prefill():
    def ttft(stored):
        bench = Bench(1)
        bench.report(0, queue={"other": 0.8})
        bench.where(ticket := bench.submit(200, [stored]))
        return bench.now + ticket.prediction.ttft

    assert round(ttft(0) / ttft(18), 2) == 1.22


def test_a_queue_is_its_work_and_not_its_length():
    bench = Bench()
    bench.report(0, queue={"long": 2.0})
    bench.report(1, queue=dict.fromkeys("abcde", 0.01))
    assert bench.where(bench.submit(100)) == 1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("worse", "request_"),
    [
        ({"decoding": 30}, {}),
        ({"kv_tokens": 1000, "running_tokens": 950}, {}),
        ({"resident_adapters": ["other"]}, {"adapter": "mine"}),
        ({"load": 1e-4}, {"stored": [9, 9], "on_device": [0, 9]}),
        ({"peers": 0}, {"stored": [0, 0, 9]}),
    ],
)
def test_each_cost_counts(worse, request_, seed):
    bench = Bench(3, seed=seed)
    bench.dispatcher.policy.answer_seconds.value = 5
    usual = {"resident_adapters": ["mine"], "peers": 2, "load": 1e-4}
    bench.report(0, **usual | worse)
    bench.report(1, **usual)
    bench.report(2, **usual, queue={"long": 9.0})
    assert bench.where(bench.submit(100, **request_)) == 1


@pytest.mark.parametrize(("disk_read", "cached"), [(1e-4, 90), (1e-2, 0)])
def test_a_disk_counts_only_where_it_is_quicker_than_computing(disk_read, cached):
    bench = Bench(1)
    (replica,) = bench.replicas
    bench.report(0, disk_read=disk_read)
    sightings = {replica: Sighting([b"key"] * 9, 100, stored=0, on_disk=9)}
    bench.dispatcher.submit(ticket := Ticket("", "", "", sightings, bool, lambda: None))
    assert ticket.prediction.cached_tokens == cached


@pytest.mark.parametrize(("a", "chosen"), [(0.8e-3, 1), (0.2e-3, 0)])
def test_only_a_clearly_quicker_replica_is_worth_waiting_for(a, chosen):
    bench, status = Bench(), Bench.status(queue={"other": 0.5})
    status.costs.a = a
    bench.replicas[0].update(status)
    assert bench.where(bench.submit(5000)) == chosen


def test_its_own_decisions_count_before_any_status_shows_them():
    bench = Bench(4)
    assert {bench.where(bench.submit(500)) for _ in range(4)} == {0, 1, 2, 3}


def test_a_status_replaces_what_was_booked_and_a_first_token_ends_it():
    bench = Bench(1)
    ticket, replica = bench.submit(500, stored=[40]), bench.replicas[0]
    backlogs = [replica.backlog(0)]
    # The engine has not looked in its cache, then finds less than was predicted, then is done.
    for fields in (
        {"queue": {"0": 0.5}},
        {"queue": {"0": 0.3}},
        {"reports": [Report(request="0")]},
    ):
        bench.report(0, **fields)
        backlogs.append(replica.backlog(0))
    assert backlogs == pytest.approx([0.1, 0.1, 0.3, 0])
    assert replica.sent.match(ticket.sightings[replica].keys) == 49


def test_a_request_that_no_status_names_does_not_block_its_replica():
    bench = Bench(1)
    bench.submit(500)
    waiting = bench.submit(500)
    bench.now = 2.0
    bench.report(0, decoding=1)
    assert waiting.replica


def test_routers_do_not_break_ties_alike():
    benches = [Bench(8, seed=seed) for seed in range(16)]
    assert max(Counter(bench.where(bench.submit(100)) for bench in benches).values()) <= 6


@pytest.mark.parametrize("whose", ["own", "another's"])
def test_a_request_gives_way_for_a_moment_only_beside_other_routers(whose):
    bench = Bench(replicas=1)
    name = bench.submit(20).id if whose == "own" else "another's"
    bench.report(0, reports=[Report(request=name, prompt_tokens=20)] * 8)
    bench.report(0, queue={"busy": 5.0})
    ticket = bench.submit(1000)
    bench.now = 1.0
    bench.report(0)
    assert ticket.held == (whose != "own")
    assert (bench.where(ticket), bench.now < 1.03) == (0, True)


def test_a_burst_on_a_new_prefix_computes_it_once_and_then_spreads():
    bench = Bench(4)
    for number in range(4):
        bench.report(number, peers=3)
    leader, *followers = [bench.submit(2050, prefix="document") for _ in range(9)]
    assert bench.sent == [leader]
    assert len({ticket.replica for ticket in served(bench, 9)}) > 1
    assert {ticket.prediction.cached_tokens for ticket in followers} == {2040}


@pytest.mark.parametrize("with_an_error", [False, True])
def test_a_follower_takes_over_from_a_leader_that_ends_with_no_token(with_an_error):
    bench = Bench()
    leader, *followers = [bench.submit(2050, prefix="document") for _ in range(3)]
    bench.dispatcher.finish(leader, answered=with_an_error)
    bench.where(followers[0])
    assert (followers[0].prediction.cached_tokens, followers[1].held) == (0, True)


def test_a_repeat_does_not_wait_for_the_report_of_an_answer_that_has_ended():
    bench = Bench(engine_blocks=1000)
    bench.where(first := bench.submit(501, prefix="mine"))
    bench.dispatcher.finish(first, answered=True)
    again = bench.submit(501, prefix="mine")
    assert (again.replica, again.prediction.cached_tokens) == (first.replica, 500)


def served(bench, count):
    for turn in range(count):
        while len(bench.sent) <= turn:
            bench.now = bench.dispatcher.wake_at
            bench.dispatcher.advance()
        bench.answer(bench.sent[turn])
    return bench.sent[:count]


def test_held_requests_go_least_work_first():
    bench = Bench(1)
    first, long, cached, short = (
        bench.submit(tokens, [held]) for tokens, held in [(500, 0), (900, 0), (950, 90), (200, 0)]
    )
    assert served(bench, 4) == [first, cached, short, long]


def test_a_long_request_is_not_passed_for_ever():
    bench = Bench(1)
    bench.submit(100)
    long = bench.submit(1000)
    for _ in range(100):
        bench.submit(100)
        if not long.held:
            break
        bench.answer(bench.sent[-1])
    assert 5 < bench.sent.index(long) < 50


def test_a_flood_of_short_requests_gets_only_its_tenants_share():
    bench = Bench(1)
    for _ in range(50):
        bench.submit(100, tenant="loud")
    quiet = [bench.submit(300, tenant="quiet") for _ in range(2)]
    assert set(quiet) < set(served(bench, 10))


def test_a_full_queue_refuses_the_tenant_that_fills_it():
    bench = Bench(1, max_held=4)
    loud = [bench.submit(1000, tenant="loud") for _ in range(6)]
    assert [ticket.retry_after for ticket in loud] == [None] * 5 + [3]
    quiet = bench.submit(1000, tenant="quiet")
    assert (quiet.held, bool(loud[4].retry_after), len(bench.dispatcher)) == (True, True, 4)


def test_requests_pinned_to_a_busy_replica_hold_up_no_others():
    bench = Bench()
    for _ in range(100):
        bench.submit(100, allowed=lambda replica: replica is bench.replicas[0])
    assert (bench.where(bench.submit(500)), bench.now < 0.01) == (1, True)


def test_a_held_request_is_told_when_no_replica_is_left():
    bench = Bench(1)
    _, *held = (bench.submit(1000) for _ in range(3))
    bench.replicas[0].ready = False
    bench.dispatcher.advance()
    assert [(t.held, t.replica, t.retry_after) for t in held] == [(False, None, None)] * 2


def test_a_short_request_is_not_held_from_an_engine_that_would_put_it_first():
    bench = Bench(1, shortest_first=True)
    bench.submit(2000)
    assert (bench.submit(50).held, bench.submit(3000).held) == (False, True)


def test_an_idle_replica_is_better_than_cutting_in():
    bench = Bench(shortest_first=True)
    bench.report(0, queue={"long": 5.0})
    assert bench.where(bench.submit(500, stored=[10])) == 1


def test_an_engines_own_cache_is_remembered_until_others_would_have_filled_it():
    bench = Bench(1, engine_blocks=20)
    bench.answer(bench.submit(101, prefix="mine"))
    bench.answer(again := bench.submit(101, prefix="mine"))
    bench.report(0, reports=[Report(request="another router's", prompt_tokens=200)])
    bench.answer(late := bench.submit(101, prefix="mine"))
    assert (again.prediction.cached_tokens, late.prediction.cached_tokens) == (100, 0)


def test_its_memory_stands_in_for_an_index_that_is_away():
    bench = Bench(4)
    bench.answer(first := bench.submit(101, [None] * 4, "mine"))
    again = bench.submit(101, [None] * 4, "mine")
    assert (again.replica, again.prediction.cached_tokens) == (first.replica, 100)
