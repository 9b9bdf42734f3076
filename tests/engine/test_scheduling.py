import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvstore.arena import Arena
from kvstore.directory import Directory
from kvstore.settings import StoreSettings
from testbed.models import random_prompt
from testbed.stores import IDENTITY, eventually
from worker.builtin import engine as engine_module
from worker.builtin.engine import Engine
from worker.builtin.model import load_model
from worker.builtin.pages import KVCache
from worker.builtin.runner import Runner
from worker.builtin.sampling import Sampling


class Rig:
    """An engine of 2,048 tokens, and a log of the segments in each of its steps."""

    def __init__(self, folder, device, redis_url, compute):
        model = load_model(folder, "tiny", device, "float32")
        cache = KVCache(model, 128)
        runner, self.steps = Runner(model, cache), []
        runner.step_tokens, step = 128, runner.step
        runner.step = lambda parts, samplers: self.steps.append(parts) or step(parts, samplers)
        self.arena = Arena(cache.pages(), host_bytes=16 << 20, device_bytes=0, host="127.0.0.1")
        settings = StoreSettings(redis_url=redis_url, replica="rig")
        self.store = Directory(IDENTITY, [self.arena], settings)
        self.engine = Engine(runner, compute, cache, self.store, frozenset())

    async def generate(self, prompt, count):
        sampling = Sampling(max_tokens=count, temperature=0)
        async with self.engine.generate("request", prompt, sampling, "", "tiny") as outputs:
            return [output.token.id async for output in outputs]

    def computed_tokens(self):
        return sum(len(segment.tokens) for step in self.steps for segment in step)


@pytest.fixture
async def rig(tiny_model, device, redis):
    with ThreadPoolExecutor(1) as compute:
        rig = Rig(tiny_model, device, redis.url, compute)
        with contextlib.closing(rig.arena):
            yield rig
            await eventually(lambda: not rig.engine._sequences)
            assert rig.store.tiers.all[0].pool.counts().pinned == 0
            await rig.engine.close()
            await rig.store.close()


async def test_decoding_goes_on_beside_a_chunked_prefill(rig, reference):
    prompts = [random_prompt(length, length) for length in (900, 20, 30)]
    answers = await asyncio.gather(*(rig.generate(prompt, 12) for prompt in prompts))
    assert answers == [reference.generate(prompt, 12)[0] for prompt in prompts]
    assert [1, 1, 126] in [[len(segment.tokens) for segment in step] for step in rig.steps]


async def test_a_burst_on_one_prefix_computes_it_once(rig, reference):
    prompts = [random_prompt(400, 0) + random_prompt(10, seed) for seed in range(1, 5)]
    answers = await asyncio.gather(*(rig.generate(prompt, 1) for prompt in prompts))
    assert answers == [reference.generate(prompt, 1)[0] for prompt in prompts]
    assert rig.computed_tokens() == 400 + 4 * 10


async def test_requests_wait_for_pages_and_move_when_they_outgrow_them(rig, reference, monkeypatch):
    monkeypatch.setattr(engine_module, "_FIRST_HEADROOM", 8)
    prompts = [random_prompt(700, seed) for seed in range(3)]
    answers = await asyncio.gather(*(rig.generate(prompt, 40) for prompt in prompts))
    assert answers == [reference.generate(prompt, 40)[0] for prompt in prompts]


async def test_abandoning_a_request_in_prefill_spares_one_that_waits_on_it(rig, reference):
    prompt = random_prompt(1000, 0)
    abandoned, waiting = (asyncio.create_task(rig.generate(prompt, 4)) for _ in range(2))
    await eventually(lambda: rig.steps)
    abandoned.cancel()
    assert await waiting == reference.generate(prompt, 4)[0]
