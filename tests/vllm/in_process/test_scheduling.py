"""The connector under vLLM's own schedulers. Every step checks the KV that it attends to."""

import asyncio
import itertools
import random
import threading

import pytest
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import RequestStatus

from kvstore.ranks import ENGINE, slots_of
from kvstore.stubs.kvmesh_pb2 import Outcome
from testbed.vllm_engines import BLOCK, Engine

both_schedulers = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


class Gate:
    """Holds up, or fails, the last rank's copies into or out of the engine."""

    def __init__(self, engine, side, error=""):
        self.reached, self.open, self.jobs = threading.Event(), threading.Event(), 0
        arena = engine.executor.ranks[-1].connector.rank._arena
        run = arena.run

        async def gated(job):
            if getattr(job.copy, side).space == ENGINE:
                self.jobs += 1
                self.reached.set()
                if error:
                    return Outcome(error=error)
                await asyncio.to_thread(self.open.wait, 30)
            return await run(job)

        arena.run = gated


@both_schedulers
@pytest.mark.parametrize(
    "parallel", [{}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}], ids=["1", "2x2"]
)
def test_a_peer_reuses_a_chunked_prompt_and_its_answer(start, new_prompt, overlap, parallel):
    owner, reader = (start(overlap=overlap, **parallel) for _ in range(2))
    assert isinstance(reader.scheduler, AsyncScheduler) == overlap
    prompt = new_prompt(500)
    first = owner.add(prompt, 77)
    owner.drain()
    # The last token of an answer has no KV.
    assert reader.complete([*prompt, *owner.outputs[first], 7]) == 576
    assert reader.complete(prompt, cache_salt="another") == 0
    assert reader.complete(prompt[:320]) == 320 - BLOCK


@both_schedulers
def test_a_failed_load_is_computed_once_and_not_counted(start, new_prompt, overlap):
    owner, reader = (start(overlap=overlap, tensor_parallel_size=2) for _ in range(2))
    prompt = new_prompt()
    owner.complete(prompt)
    assert reader.complete(prompt[:65]) == 64
    gate = Gate(reader, "target", error="out of memory")
    assert reader.complete(prompt) == 64
    assert reader.store.counters["loads_failed"] == 1
    assert gate.jobs <= 2  # One as the blocks arrive, and one after.


@both_schedulers
@pytest.mark.parametrize("ending", ["whole", "cut short", "aborted"])
def test_blocks_reach_vllm_while_later_ones_travel(start, new_prompt, monkeypatch, overlap, ending):
    monkeypatch.setattr("kvstore.reads._PIECE_BYTES", 1)
    monkeypatch.setattr("kvstore.fetching.CALL_SECONDS", 20)
    owner, reader, prompt = start(), start(overlap=overlap), new_prompt()
    owner.complete(prompt)
    assert reader.complete(prompt[:65]) == 64
    arena, go_on = reader.executor.ranks[-1].connector.rank._arena, threading.Event()
    run, reads, copied = arena.run, itertools.count(), []

    async def stalling(job):
        if job.HasField("read") and next(reads) >= 4:
            await asyncio.to_thread(go_on.wait, 30)
            if ending == "cut short":
                return Outcome(error="the peer has gone")
        if job.copy.target.space == ENGINE:
            copied.extend(slots_of(job.copy.target).tolist())
        return await run(job)

    arena.run = stalling
    name = reader.add(prompt)
    reader.run_until(lambda: len(copied) == 4)
    assert copied == reader.scheduler.kv_cache_manager.get_block_ids(name)[0][2:6]
    if ending == "aborted":
        reader.core.abort_requests([name])
    go_on.set()
    reader.drain()
    assert reader.cached.get(name) == {"whole": 512, "cut short": 6 * BLOCK}.get(ending)
    assert not reader.store.counters["loads_failed"]


def test_a_block_that_one_rank_failed_to_save_is_not_offered(start, new_prompt):
    owner, reader = (start(tensor_parallel_size=2) for _ in range(2))
    Gate(owner, "source", error="out of memory")
    prompt = new_prompt()
    assert (owner.complete(prompt), reader.complete(prompt)) == (0, 0)


@both_schedulers
def test_steps_go_on_during_a_load_and_an_abort_frees_its_pages_after_it(
    start, new_prompt, overlap
):
    owner, reader = start(), start(overlap=overlap)
    prompt = new_prompt()
    owner.complete(prompt)
    gate, loading = Gate(reader, "target"), reader.add(prompt)
    reader.run_until(gate.reached.is_set)
    assert reader.scheduler.requests[loading].status == RequestStatus.WAITING_FOR_REMOTE_KVS
    reader.core.abort_requests([loading])
    other = reader.add(new_prompt(), 40)
    reader.run_until(lambda: other in reader.finished)
    assert len(reader.scheduler.kv_cache_manager.get_block_ids(loading)[0]) == 512 // BLOCK
    gate.open.set()
    reader.drain()
    assert reader.complete(prompt) == 512


@both_schedulers
def test_a_slow_save_delays_no_token_and_keeps_its_pages(start, new_prompt, overlap):
    owner, reader = start(overlap=overlap, pages=40), start()
    gate, prompt = Gate(owner, "source"), new_prompt()
    saving = owner.add(prompt)
    owner.run_until(lambda: saving in owner.finished)
    owner.add(new_prompt(1000))  # It needs the pages that are being saved.
    for _ in range(20):
        owner.step()
    gate.open.set()
    owner.drain()
    assert reader.complete(prompt) == 512


def test_pages_of_a_step_in_flight_are_not_saved(start, new_prompt):
    owner, reader = start(overlap=True), start()
    prompt = new_prompt(150)
    names = [owner.add(prompt) for _ in range(2)]  # The second hits the first's unwritten pages.
    owner.run_until(lambda: owner.executor.tokens)
    owner.core.abort_requests(names)
    assert not owner.scheduler.connector.has_pending_push_work()
    owner.drain()
    assert reader.complete(prompt) == 0


def test_a_request_for_prompt_logprobs_computes_its_prompt(start, new_prompt):
    owner, reader = start(), start()
    prompt = new_prompt()
    owner.complete(prompt)
    assert reader.complete(prompt, sampling={"prompt_logprobs": 0}) == 0
    assert not reader.store.counters["blocks_fetched"]


def test_the_device_tier_comes_out_of_vllms_budget_and_serves_peers(start, new_prompt):
    page_bytes = 4 * BLOCK * 2 * 16 * 4
    owner, reader = (start(pages=100, options={"device_cache": 20 * page_bytes}) for _ in range(2))
    assert reader.scheduler.kv_cache_manager.block_pool.num_gpu_blocks == 80
    prompt = new_prompt()
    assert (owner.complete(prompt), reader.complete(prompt)) == (0, 512)
    device = reader.status().tiers[0]
    assert (device.name, device.cached, device.free) == ("device", 16, 4)


@both_schedulers
def test_preemption_and_aborts_leak_nothing_and_publish_nothing_wrong(start, new_prompt, overlap):
    settings = {"overlap": overlap, "pages": 36, "options": {"host_cache": "1MiB"}}
    engines = [start(**settings) for _ in range(2)]
    chance, stems, requests = random.Random(0), [new_prompt(300) for _ in range(4)], []
    for _ in range(50):
        engine = chance.choice(engines)
        prompt = chance.choice(stems)[: chance.randrange(40, 300)] + new_prompt(
            chance.randrange(60)
        )
        name = engine.add(prompt, chance.randrange(1, 150))
        requests.append(engine.scheduler.requests[name])
        for _ in range(chance.randrange(8)):
            for each in engines:
                each.step()
        if chance.random() < 0.25:
            engine.core.abort_requests([chance.choice(list(engine.scheduler.requests) or [name])])
    for engine in engines:
        engine.drain()
        assert set(engine.finished.values()) == {"length"}
        assert engine.store.counters["blocks_loaded"]
        assert not (engine.status().queue or engine.status().decoding)
    assert sum(request.num_preemptions for request in requests)


def test_the_disk_tier_outlasts_the_engine(tiny_model, redis, new_prompt, tmp_path):
    options, prompt = {"disk_dir": str(tmp_path), "disk_cache": "64MiB"}, new_prompt()
    for reused in (0, 512):
        with Engine(tiny_model, redis.url, options=options) as engine:
            assert engine.complete(prompt) == reused
