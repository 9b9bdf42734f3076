"""The connector in vLLM's scheduler. It starts work on the store's loop, and no step waits for it.

vLLM is offered a prefix once its read has begun, so that verified blocks reach its pages while
later ones travel. If that falls short, the load fails before any step has run on it, vLLM asks
again, and this time it is offered only what is verified and pinned in this replica's own store.
"""

import logging
import time
from bisect import bisect_left
from collections import Counter, deque
from concurrent.futures import Future
from typing import Any, NamedTuple

from kvstore import loop
from kvstore.cost import attention_pairs
from kvstore.identity import cache_mode
from kvstore.ranks import DEVICE
from kvstore.verifier import Sample
from kvstore.vllm import patches
from kvstore.vllm.holds import Hold, Holds
from kvstore.vllm.keys import Keys
from kvstore.vllm.membership import Member
from kvstore.vllm.messages import Plan, RankReport, Receipt
from kvstore.vllm.metrics import Stats, bypass_counter
from kvstore.vllm.options import Options
from kvstore.vllm.sequence import Restore, Sequence

log = logging.getLogger(__name__)

# A save holds all of a request's pages, so an answer is saved in batches, and at its end.
_ANSWER_SAVE_TOKENS = 256


class _Step(NamedTuple):
    number: int
    planned: float
    sequences: list[Sequence]
    tokens: int
    pairs: int
    failed_loads: list[str]


class _Read(NamedTuple):
    sequence: Sequence
    hold: Hold
    ends_prefill: bool


class SchedulerSide:
    def __init__(self, config: Any, options: Options) -> None:
        self._config, self._options = config, options
        self._member: Member | None = None
        self._sequences: dict[str, Sequence] = {}
        self._keying: list[Sequence] = []
        self._loads: dict[Sequence, Future[bool]] = {}
        self._failed_loads: list[str] = []
        self._due: list[_Read] = []
        self._steps: deque[_Step] = deque()
        self._step_number, self._step_ended = 0, 0.0
        self._logged: set[str] = set()
        self._reported: dict[str, int] = {}

    def bind(self, manager: Any) -> None:
        self._manager, self._holds = manager, Holds(manager)
        patches.before_cache_reset(manager, self._release_all_pages)
        groups = manager.coordinator.single_type_managers
        self._block: int = groups[0].block_size if groups else self._config.cache_config.block_size

    def start(self, ranks: list[RankReport]) -> None:
        if self._member:  # From 0.36, vLLM repeats its handshake on waking.
            return
        pages = self._manager.block_pool.num_gpu_blocks
        self._member = Member(self._config, self._options, ranks, self._block, pages)
        self._store, self._background = self._member.store, self._member.background
        self._refusal = self._member.refusal
        self._logged.add(self._refusal)
        if any(tier.name == DEVICE for tier in self._store.tiers.all) and not patches.has_budgeted:
            log.warning("The device tier is on top of vLLM's budget: unset VLLM_KV_CACHE_LAYOUT")
        self._keys = Keys(self._store.identity, self._config)

    def close(self) -> None:
        if member := self._member:
            self._member = None
            self._keys.close()
            member.close()

    def stop_sharing(self) -> None:
        """vLLM resets a connector when its weights have changed, and does not say to what."""
        self._refusal = "a reset of the cache, which may mean new weights"
        for sequence in self._sequences.values():
            self._bypass(sequence, self._refusal)

    def arrive(self, request: Any) -> None:
        sequence = self._sequences[request.request_id] = Sequence.of(request)
        # With it, 0.36 lets a client shift its positions, and so fill every cache with other KV.
        if isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params.pop("mrope_position_delta", None)
        loop.call(self._store.activity.arrive, sequence.progress)
        if self._refusal:
            self._bypass(sequence, self._refusal)
        elif self._store.tiers.all:
            sequence.keying = self._keys.chain(request)
            self._keying.append(sequence)
            self._collect_keys()

    def may_load(self, request: Any) -> bool:
        sequence = self._sequences[request.request_id]
        return bool(sequence.keying or sequence.restore)

    def offer(self, request: Any, engine_tokens: int) -> int | None:
        """Tokens that the store can add to vLLM's own hit, or None until that is known."""
        sequence = self._sequences[request.request_id]
        sequence.first_computed, sequence.engine_blocks = None, engine_tokens // self._block
        self._collect_keys()
        if sequence.keying:
            return None
        self._restore_if_useful(sequence)
        if not (restore := sequence.restore):
            return 0
        if restore.done:
            blocks = restore.prefix.blocks if restore.prefix else 0
            self._note_search(sequence, restore)
        elif not sequence.takes_promises or (
            (blocks := restore.handover.promised) <= sequence.engine_blocks
        ):
            return None
        return max(blocks - sequence.engine_blocks, 0) * self._block

    def admit(self, request: Any, tokens: int) -> None:
        """vLLM has found pages for the request, and takes `tokens` of the offer."""
        sequence = self._sequences[request.request_id]
        if not tokens:
            sequence.abandon_restore()
            return
        restore, start = sequence.restore, sequence.engine_blocks
        assert restore
        sequence.restore, end = None, start + tokens // self._block
        pages = self._manager.get_block_ids(request.request_id)[0]
        self._loads[sequence] = loop.submit(self._load(sequence, restore, pages, start, end))

    def leave(self, request: Any) -> None:
        if (sequence := self._sequences.pop(request.request_id, None)) is None:
            return
        sequence.abandon_restore()
        self._catch_up(sequence)
        progress = sequence.progress
        progress.generated, progress.ended = request.num_output_tokens, time.monotonic()
        loop.call(self._store.activity.leave, progress)

    def plan_step(self, scheduled: dict[str, int]) -> Plan:
        """vLLM has not yet added the `scheduled` tokens to what it counts as computed."""
        now, sequences, pairs = time.monotonic(), [], 0
        for request_id, tokens in scheduled.items():
            sequence = self._sequences[request_id]
            computed = sequence.request.num_computed_tokens
            if sequence.first_computed is None:
                self._begin(sequence, computed, now)
            sequences.append(sequence)
            pairs += attention_pairs(computed + tokens, computed)
        self._collect_keys()
        self._step_number += 1
        failed, self._failed_loads, tokens = self._failed_loads, [], sum(scheduled.values())
        self._steps.append(_Step(self._step_number, now, sequences, tokens, pairs, failed))
        return Plan(self._step_number, failed)

    def end_step(self, receipt: Receipt) -> list[str]:
        """Every rank has finished a step. Returns the requests whose loads have succeeded."""
        for load in receipt.adapter_loads:
            self._keys.adapters.note(load)
        while self._steps and self._steps[0].number <= receipt.step:
            step = self._steps.popleft()
            self._measure(step)
            for sequence in step.sequences:
                self._advance(sequence)
            for request_id in self._sequences.keys() & step.failed_loads:
                # With this, 0.36 would not ask again, and what did arrive would go unused.
                self._sequences[request_id].request.has_failed_kv_load = False
        for read in self._due:
            self._start_reading(*read)
        self._due.clear()
        self._holds.release_idle()
        return self._collect_loads()

    def holds_pages(self) -> bool:
        return bool(self._holds)

    def will_free_pages(self) -> bool:
        return self._holds.will_free()

    def stats(self) -> Stats | None:
        counters = dict(self._store.counters)
        if counters == self._reported:
            return None
        growth, self._reported = Counter(counters) - Counter(self._reported), counters
        return Stats(data=dict(growth))

    def _release_all_pages(self) -> None:
        self._due.clear()
        self._holds.release_all()

    def _collect_keys(self) -> None:
        """Start restores for requests that are still far back in vLLM's queue, too."""
        for sequence in [s for s in self._keying if s.keying and s.keying.done()]:
            self._keying.remove(sequence)
            keying, sequence.keying = sequence.keying, None
            assert keying
            if error := keying.exception():
                log.error("Digesting a request failed", exc_info=error)
            found = self._refusal or ("an input that has no digest" if error else keying.result())
            if isinstance(found, str):
                self._bypass(sequence, found)
            elif not sequence.request.is_finished():
                sequence.chain = found
                sequence.engine_blocks = self._blocks_in_engine(sequence.request)
                self._restore_if_useful(sequence)
                if not sequence.restore and cache_mode(found.identity.salt) != "off":
                    loop.call(self._store.tiers.touch, found.reusable())

    def _blocks_in_engine(self, request: Any) -> int:
        """A forecast: vLLM looks for itself only when the request's turn comes."""
        pool = self._manager.block_pool
        stride = self._block // pool.hash_block_size
        hashes = request.block_hashes[stride - 1 :: stride]
        return bisect_left(hashes, True, key=lambda block: not pool.get_cached_block(block, [0]))

    def _restore_if_useful(self, sequence: Sequence) -> None:
        """On a busy engine, waiting for a restore costs a step, so skip one that cannot help."""
        if sequence.chain is None or not sequence.may_load:
            return
        held, mode = sequence.engine_blocks, cache_mode(sequence.chain.identity.salt)
        sequence.progress.computed = max(sequence.progress.computed, held * self._block)
        if mode == "off" or held >= (sequence.request.num_tokens - 1) // self._block:
            sequence.abandon_restore()
        elif not sequence.restore:
            chain = sequence.keys_up_to_date()
            # Both are only hints when read from this thread. The restore itself is exact.
            has_peers = mode == "shared" and len(self._store.peers)
            if has_peers or self._store.tiers.match(chain.keys) > held:
                sequence.restore = Restore(self._store, self._background, chain, held)

    async def _load(
        self, sequence: Sequence, restore: Restore, pages: list[int], start: int, end: int
    ) -> bool:
        progress = sequence.progress
        progress.computed = end * self._block
        loaded = await restore.load(pages, start, end)
        self._note_search(sequence, restore)
        if (prefix := restore.prefix) and prefix.blocks < end:
            sequence.takes_promises, progress.computed = False, 0
            return False
        if not (prefix and loaded):
            self._give_up_loading(sequence)
            return False
        self._store.counters["blocks_loaded"] += end - start
        if progress.prefill_started is None:  # After a preemption, its usage does not change.
            prefix.note_load(progress, start, end, self._block)
        return True

    def _note_search(self, sequence: Sequence, restore: Restore) -> None:
        if restore.prefix and (progress := sequence.progress).prefill_started is None:
            restore.prefix.note_search(progress, self._block)
            progress.transfer_seconds += restore.seconds
            restore.seconds = 0.0

    def _give_up_loading(self, sequence: Sequence, error: BaseException | None = None) -> None:
        log.warning("A load failed, so it is computed", exc_info=error)
        sequence.may_load = False
        self._count("loads_failed")

    def _collect_loads(self) -> list[str]:
        loaded: list[str] = []
        for sequence in [sequence for sequence, load in self._loads.items() if load.done()]:
            load, request_id = self._loads.pop(sequence), sequence.request.request_id
            if error := load.exception():
                self._give_up_loading(sequence, error)
            (loaded if not error and load.result() else self._failed_loads).append(request_id)
        return loaded

    def _begin(self, sequence: Sequence, computed: int, now: float) -> None:
        progress, lora = sequence.progress, self._config.lora_config
        sequence.first_computed = progress.computed = computed
        if progress.prefill_started is None:
            progress.prefill_started, progress.local_tokens = now, computed - progress.peer_tokens
        if sequence.chain is not None and (adapter := sequence.chain.identity.adapter):
            activity = self._store.activity
            others = [other for other in activity.resident_adapters if other != adapter]
            activity.resident_adapters = [adapter, *others][: lora.max_cpu_loras]

    def _measure(self, step: _Step) -> None:
        # With steps in flight, one starts when the one before it ends.
        started, self._step_ended = max(step.planned, self._step_ended), time.monotonic()
        if step.tokens > len(step.sequences):
            seconds = self._step_ended - started
            loop.call(self._store.meter.observe_step, step.tokens, step.pairs, seconds)

    def _advance(self, sequence: Sequence) -> None:
        # Asked also of one that bypasses, as its blocks still enter vLLM's own cache.
        if (doubt := self._keys.doubt(sequence.request)) and sequence.chain is not None:
            self._bypass(sequence, doubt)
        if not sequence.request.is_finished():
            self._catch_up(sequence)

    def _catch_up(self, sequence: Sequence) -> None:
        """Report its progress, and hold the pages that are due to be read.

        They are read only once the step's receipt is in, which may cast doubt on them. For a
        request's last step, that is after vLLM has freed its pages.
        """
        request, progress, activity = sequence.request, sequence.progress, self._store.activity
        settled, answering = sequence.settled_tokens(), sequence.has_token
        progress.computed = settled or progress.computed
        sequence.has_token = request.num_output_tokens > 0
        if ends_prefill := sequence.has_token and not answering:
            loop.call(self._store.first_token, progress, sequence.chain, time.monotonic())
        elif not answering:
            loop.call(activity.changed.fire)
        blocks = settled // self._block
        batch = _ANSWER_SAVE_TOKENS if answering and not request.is_finished() else 1
        is_due = ends_prefill or (blocks - sequence.saved_blocks) * self._block >= batch
        if sequence.chain is not None and settled and is_due:
            sequence.saved_blocks = blocks
            self._due.append(_Read(sequence, self._holds.take(request, blocks), ends_prefill))

    def _start_reading(self, sequence: Sequence, hold: Hold, ends_prefill: bool) -> None:
        if sequence.chain is None:
            return
        store, request = self._store, sequence.request
        chain, pages, prompt = sequence.keys_up_to_date(), hold.pages, None
        if ends_prefill and not request.mm_features and request.prompt_embeds is None:
            model = request.lora_request.name if request.lora_request else store.description.model
            prompt = Sample(request.prompt_token_ids[:], model, chain.identity)

        async def read() -> None:
            inspection = prompt and store.inspect(sequence.progress, prompt, pages)
            try:
                await store.save(chain, len(pages), pages)
            finally:
                if inspection:
                    await inspection

        hold.until(read())

    def _bypass(self, sequence: Sequence, reason: str) -> None:
        sequence.chain, sequence.progress.bypass = None, reason
        sequence.abandon_restore()
        self._count(bypass_counter(reason))
        if reason not in self._logged:
            self._logged.add(reason)
            log.warning("Requests bypass the store because of %s", reason)

    def _count(self, name: str) -> None:
        loop.call(self._store.counters.update, [name])
