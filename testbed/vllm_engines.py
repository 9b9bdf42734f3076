"""vLLM's own engine core, scheduler and connector classes, with a stand-in for the model.

It needs no kernels, so it runs releases that cannot serve on this machine. A token's "KV" is a
hash of everything before it, and each step checks all the KV that it would attend to. A step
runs only when its result is asked for, as late as a GPU could run it.
"""

import contextlib
import time
import uuid
import zlib
from collections import deque
from concurrent.futures import Future
from unittest import mock

import numpy as np
import redis
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu import kv_connector as runner_hooks
from vllm.v1.worker.utils import allocate_kv_cache

from kvstore import loop

BLOCK, LAYERS = 32, 4
FROM_036 = hasattr(specs, "KVCacheLayerConfig")


def layer_of(window=None, **fields):
    """What an attention layer asks of vLLM's cache, in this release's form."""
    fields = {
        "block_size": BLOCK,
        "num_kv_heads": 2,
        "head_size": 8,
        "dtype": torch.float32,
    } | fields
    if not FROM_036:
        kind = specs.SlidingWindowSpec if window else specs.FullAttentionSpec
        return kind(sliding_window=window, **fields)
    if window:
        return managers.SlidingWindowManager.layer_config(
            specs.AttentionSpec(**fields), sliding_window=window
        )
    return managers.FullAttentionManager.layer_config(specs.AttentionSpec(**fields))


class _LateResult(Future):
    def __init__(self, executor, work):
        super().__init__()
        self.executor, self.work = executor, work

    def result(self, timeout=None):
        while not self.done():
            earliest = self.executor.in_flight.popleft()
            earliest.set_result(earliest.work())
        return super().result()


class _Rank:
    def __init__(self, config, kv_cache_config, rank):
        config.parallel_config.rank = self.number = rank
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.layers = allocate_kv_cache(kv_cache_config, torch.device("cpu"), layout)
        self.groups = [group.layer_names for group in kv_cache_config.kv_cache_groups]
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, kv_cache_config
        )
        arguments = (kv_cache_config, self.layers, None) if FROM_036 else (self.layers,)
        with mock.patch.object(runner_hooks, "get_kv_transfer_group", lambda: self.connector):
            self.hooks = runner_hooks.ActiveKVConnector(config, *arguments)

    def forward(self, pages, start, states):
        """Whether the KV before `start` is right. Writes the rest."""
        places = torch.arange(len(states))
        row, right = places % BLOCK, True
        for names, table in zip(self.groups, pages, strict=True):
            page = torch.tensor(table)[places // BLOCK]
            for name in names:
                words = self.layers[name].view(torch.int32)
                own = (states ^ (zlib.crc32(name.encode()) >> 1) ^ self.number)[:, None, None]
                right &= bool((words[page[:start], :, row[:start]] == own[:start]).all())
                words[page[start:], :, row[start:]] = own[start:]
        return right


class StandInExecutor(Executor):
    """Subclasses set `layers` and `budget`."""

    def _init_executor(self):
        self.ranks, self.in_flight, self.tokens, self.wrong = [], deque(), {}, []

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, **options):
        parallel = self.parallel_config
        stages, names = parallel.pipeline_parallel_size, list(self.layers)
        ranks = [divmod(rank, parallel.tensor_parallel_size) for rank in range(parallel.world_size)]
        match method:
            case "get_kv_cache_spec" | "get_kv_cache_layer_configs":
                split = np.array_split(names, stages)
                return [{str(name): self.layers[name] for name in split[pp]} for pp, _ in ranks]
            case "get_supported_kv_cache_layouts":
                return [["LBNHC"]] * len(ranks)
            case "determine_available_memory":
                return [self.budget // stages] * len(ranks)
            case "initialize_from_config":
                with set_current_vllm_config(self.vllm_config):
                    self.ranks = [_Rank(self.vllm_config, c, n) for n, c in enumerate(args[0])]
            case "get_kv_connector_handshake_metadata":
                reports = (rank.connector.get_handshake_metadata() for rank in self.ranks)
                return [{place: report} for place, report in zip(ranks, reports, strict=True)]
        return []

    def execute_model(self, step, non_block=False):
        scheduler, work = self.scheduler(), []
        for name, count in step.num_scheduled_tokens.items():
            request = scheduler.requests[name]
            self.tokens.setdefault(name, request.all_token_ids[:])
            pages = scheduler.kv_cache_manager.get_block_ids(name)
            work.append((request, pages, request.num_computed_tokens - count, count))
        self.in_flight.append(result := _LateResult(self, lambda: self._run(step, work)))
        return result

    def sample_tokens(self, grammar_output, non_block=False):
        return self.in_flight[-1]

    def check_health(self):
        pass

    def shutdown(self):
        for rank in self.ranks:
            rank.connector.shutdown()

    def _run(self, step, work):
        if not work:
            return self.kv_output_aggregator.aggregate(
                [r.hooks.no_forward(step) for r in self.ranks]
            )
        for rank in self.ranks:
            rank.hooks.pre_forward(step)
        names, sampled = list(step.num_scheduled_tokens), [self._forward(*part) for part in work]
        index = {} if FROM_036 else {"req_id_to_index": {n: i for i, n in enumerate(names)}}
        outputs = [
            ModelRunnerOutput(
                req_ids=names,
                sampled_token_ids=sampled,
                kv_connector_output=rank.hooks.post_forward(step.finished_req_ids),
                **index,
            )
            for rank in self.ranks
        ]
        return self.kv_output_aggregator.aggregate(outputs)

    def _forward(self, request, pages, start, count):
        tokens, end = self.tokens[request.request_id], start + count
        state, states = zlib.crc32((request.cache_salt or "").encode()), []
        for token in tokens[:end]:
            states.append(state := (state * 1_000_003 + token) % 2_147_483_647)
        states = torch.tensor(states, dtype=torch.int32)
        if not all([rank.forward(pages, start, states) for rank in self.ranks]):  # noqa: C419
            self.wrong.append(request.request_id)
        if end < request.num_prompt_tokens or end < len(request.all_token_ids):
            return []
        del tokens[end:]
        tokens.append(3 + state % 250)
        return tokens[-1:]


class Engine(contextlib.AbstractContextManager):
    def __init__(
        self, model, redis_url, *, overlap=False, pages=256, layers=None, options=None, **arguments
    ):
        transfer = KVTransferConfig(
            kv_connector="KVMeshConnector",
            kv_connector_module_path="kvstore.connector",
            kv_role="kv_both",
            kv_connector_extra_config={"redis_url": redis_url, "host_cache": "8MiB"}
            | (options or {}),
        )
        defaults = {"served_model_name": "tiny", "max_model_len": 1024, "block_size": BLOCK}
        defaults |= {"dtype": "float32", "enforce_eager": True, "max_num_batched_tokens": 200}
        defaults |= {"max_num_seqs": 16, "skip_tokenizer_init": True}
        defaults |= {"async_scheduling": overlap and FROM_036, "distributed_executor_backend": "mp"}
        # The CPU platform would ask for its kernels, and turn asynchronous scheduling off.
        with mock.patch.object(type(current_platform), "check_and_update_config"):
            config = EngineArgs(
                model=str(model), kv_transfer_config=transfer, **defaults | arguments
            ).create_engine_config()
        # Without Triton, 0.32 would refuse it beside pipeline parallelism.
        config.scheduler_config.async_scheduling = overlap
        layers = {
            f"model.layers.{n}.attn": layer
            for n, layer in enumerate(layers or [layer_of()] * LAYERS)
        }
        page_bytes = sum(getattr(layer, "spec", layer).page_size_bytes for layer in layers.values())
        fields = {"layers": layers, "budget": pages * page_bytes}
        self.core = EngineCore(config, type("Executor", (StandInExecutor,), fields), True)
        self.executor, self.scheduler = self.core.model_executor, self.core.scheduler
        self.executor.scheduler = lambda: self.scheduler
        self.store = self.scheduler.connector.scheduler._store
        self.store._index._patience = 10  # On a busy machine, a slow lookup would be a miss.
        self.index = redis.Redis.from_url(redis_url)
        self.cached, self.outputs, self.finished = {}, {}, {}
        # The stand-in is quicker than any fetch, and a real model is not.
        loop.call(self.store.meter.__init__)
        for tokens, pairs in ((1, 1), (100, 1), (100, 1000)):
            loop.call(self.store.meter.observe_step, tokens, pairs, tokens, True)
        self.store.meter.observe_step = lambda *sample: None

    def __exit__(self, *exception):
        self.executor.shutdown()
        self.scheduler.shutdown()

    def add(self, prompt, max_tokens=4, sampling=None, **fields):
        name = uuid.uuid4().hex
        parameters = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling or {})
        hasher = self.core.request_block_hasher
        self.core.add_request(
            Request(name, prompt, parameters, None, block_hasher=hasher, **fields)
        )
        return name

    def step(self):
        outputs, ran = self.core.step_fn()
        for output in (o for batch in (outputs or {}).values() for o in batch.outputs):
            self.outputs.setdefault(output.request_id, []).extend(output.new_token_ids)
            if output.prefill_stats:
                self.cached[output.request_id] = output.prefill_stats.num_cached_tokens
            if output.finish_reason is not None:
                self.finished[output.request_id] = str(output.finish_reason)
        assert not self.executor.wrong, "a step attended to wrong KV"
        if not ran:
            time.sleep(0.001)

    def run_until(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def drain(self):
        """Until the engine would sleep, with every page and slot back."""
        self.run_until(lambda: not (self.scheduler.has_requests() or self.core.batch_queue))
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        self.run_until(lambda: not any(tier.pinned for tier in self.status().tiers))
        self.run_until(self._has_published)

    def _has_published(self):
        async def held():
            return [(tier.name, list(tier.pool.held_keys())) for tier in self.store.tiers.all]

        prefix = f"kvmesh:blocks:{self.store.card.incarnation}:"
        return all(
            {key[:8] for key in keys} <= self.index.smembers(prefix + tier)
            for tier, keys in loop.run(held())
            if tier != "disk"
        )

    def status(self):
        async def read():
            return self.store.status()

        return loop.run(read())

    def complete(self, prompt, *arguments, **fields):
        """The tokens that were reused."""
        name = self.add(prompt, *arguments, **fields)
        self.drain()
        assert self.finished[name] == "length"
        return self.cached[name]
