"""The store for programs that call a transformers model themselves."""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, Self, TypeVar

import torch
import transformers

from kvstore import loop
from kvstore.arena import Arena
from kvstore.checkpoint import weights_version
from kvstore.copies import Pages
from kvstore.cost import attention_pairs
from kvstore.directory import Directory
from kvstore.errors import KVMeshError
from kvstore.identity import Identity
from kvstore.keys import BlockChain
from kvstore.memory import zeros
from kvstore.network import LOOPBACK
from kvstore.settings import StoreSettings, default_replica_name
from kvstore.shareable import why_unshareable

_BLOCK = 16
_SAMPLES = 256
T = TypeVar("T")
# The first pass also warms the model up, so it is not timed.
_TRIAL_TOKENS = (1, 1, 32, 128)


class SharedCache:
    """A prefix cache for `model`, shared with each process that has the same model and Redis.

    Prompts are cached up to `max_tokens`. `host` is the address that the others reach this
    process at: any but loopback needs KVMESH_CLUSTER_SECRET. Threads may share one.
    """

    def __init__(
        self,
        model: Any,
        redis_url: str,
        *,
        cache_bytes: int = 1 << 30,
        max_tokens: int = 8192,
        host: str = LOOPBACK,
    ) -> None:
        if reason := _why_not(model):
            raise KVMeshError(f"This model's KV cannot be shared rightly: it has {reason}.")
        if max_tokens < _BLOCK:
            raise KVMeshError(f"max_tokens must be at least {_BLOCK}.")
        settings = StoreSettings(
            redis_url=redis_url,
            replica=default_replica_name(),
            host=host,
            secret=os.environ.get("KVMESH_CLUSTER_SECRET", ""),
        )
        self._model, self._state = model, _state_of(model)
        self._pages, self._turn = range(max_tokens // _BLOCK), threading.Lock()
        self._running: list[Future[Any]] = []
        trials = [_time_prefill(model, tokens) for tokens in _TRIAL_TOKENS]
        # The store needs memory that stays put, and transformers' caches move as they grow.
        self._staged = [
            zeros((len(self._pages) * _BLOCK, *part.shape[1:]), part.dtype, part.device)
            for part in _parts(trials[0][1])
        ]
        pages = Pages([part.view(len(self._pages), -1) for part in self._staged])
        self._identity = _identity_of(model, self._staged)
        with contextlib.ExitStack() as stack:
            arena = Arena(pages, host_bytes=cache_bytes, device_bytes=0, host=host)
            stack.callback(arena.close)
            self._store = loop.run(self._open(arena, settings))
            stack.callback(lambda: loop.run(self._store.close()))
            for tokens, (seconds, _) in zip(_TRIAL_TOKENS[1:], trials[1:], strict=True):
                self._store.meter.observe_step(tokens, attention_pairs(tokens), seconds, True)
            loop.run(self._store.start())
            self._resources: contextlib.ExitStack | None = stack.pop_all()

    def load(self, tokens: Sequence[int], salt: str = "") -> transformers.DynamicCache:
        """The KV of the longest prefix of `tokens` that is quicker fetched than computed.

        Pass it to the model as `past_key_values`. It never has the last token, and is empty
        after a miss. Only calls with equal `salt`s share.
        """
        past = transformers.DynamicCache(config=self._model.config)
        with self._staging():
            chain = self._chain(tokens[: len(self._pages) * _BLOCK + 1], salt)
            if length := self._run(self._restore(chain)) * _BLOCK:
                parts = [part[:length].transpose(0, 1)[None] for part in self._staged]
                for layer in range(len(parts) // 2):
                    past.update(parts[2 * layer], parts[2 * layer + 1], layer)  # It copies them.
                self._synchronize()
        return past

    def save(self, tokens: Sequence[int], past: transformers.Cache, salt: str = "") -> None:
        """Share `past`, which the model must have computed from `tokens` alone, with no padding."""
        length = min(len(tokens), past.get_seq_length(), len(self._pages) * _BLOCK)
        with self._staging(), torch.no_grad():
            chain = self._chain(tokens[:length], salt)
            if not chain.keys:
                return
            parts = _parts(past)
            if _layout(parts) != _layout(self._staged):
                raise KVMeshError("That cache is not of this model.")
            for staged, part in zip(self._staged, parts, strict=True):
                staged[:length] = part[:length]
            self._synchronize()
            self._run(self._store.save(chain, len(chain.keys), self._pages))

    def close(self) -> None:
        """This process's blocks go with it."""
        with self._staging():
            stack, self._resources = self._resources, None
            if stack:
                stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _staging(self) -> Iterator[None]:
        with self._turn:
            wait(self._running)  # After Ctrl-C, the last call's copy may still be going on.
            yield

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        self._running = [running := loop.submit(work)]
        return running.result()

    async def _open(self, arena: Arena, settings: StoreSettings) -> Directory:
        return Directory(self._identity, [arena], settings)

    async def _restore(self, chain: BlockChain) -> int:
        prefix = await self._store.restore(chain)
        with prefix.pinned:
            return prefix.blocks if await self._store.load(prefix, self._pages) else 0

    def _chain(self, tokens: Sequence[int], salt: str) -> BlockChain:
        if not self._resources:
            raise KVMeshError("This SharedCache is closed.")
        if _state_of(self._model) != self._state:
            raise KVMeshError(
                "The model has changed since this SharedCache was made: make another."
            )
        try:
            return BlockChain(self._identity.for_request(f"library:{salt}"), list(tokens))
        except (TypeError, OverflowError):
            raise KVMeshError("Tokens must be one flat sequence of token ids.") from None

    def _synchronize(self) -> None:
        """The store copies on streams of its own."""
        if self._staged[0].is_cuda:
            torch.cuda.current_stream(self._staged[0].device).synchronize()


def _why_not(model: Any) -> str | None:
    if getattr(model, "peft_config", None):
        return "adapters that can be switched unseen; merge them first"
    if model.training:
        return "dropout on; call eval() first"
    if model._is_stateful:
        return "recurrent state"
    if len({tensor.device for tensor in model.parameters()}) > 1:
        return "layers on several devices"
    return why_unshareable(model.config.get_text_config().to_dict())


def _state_of(model: Any) -> object:
    """torch counts changes in place, but not in inference mode or through `.data`, as PEFT merges.

    Those change most of a tensor, so a few of its values show them.
    """
    tensors = (*model.parameters(), *model.buffers())
    versions = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
    samples = [t.detach().flatten()[:: t.numel() // _SAMPLES | 1] for t in tensors]
    values = torch.cat([sample.float() for sample in samples]).cpu().numpy().tobytes()
    return versions, values, model.training, torch.is_autocast_enabled(model.device.type)


@torch.inference_mode()
def _time_prefill(model: Any, tokens: int) -> tuple[float, transformers.Cache]:
    started, ids = time.monotonic(), torch.zeros((1, tokens), dtype=torch.long, device=model.device)
    output = model.base_model(input_ids=ids, use_cache=True)
    output[0].sum().item()  # Waits for a GPU.
    if not getattr(output, "past_key_values", None):
        raise KVMeshError("This model keeps no KV cache.")
    return time.monotonic() - started, output.past_key_values


def _parts(past: transformers.Cache) -> list[torch.Tensor]:
    """Each layer's keys and values, as [token, head, dimension]."""
    parts = [part for layer in past.layers for part in (layer.keys, layer.values)]
    if any(len(part) != 1 for part in parts):
        raise KVMeshError("Only the cache of a batch of one can be saved.")
    return [part[0].transpose(0, 1) for part in parts]


def _layout(parts: list[torch.Tensor]) -> str:
    return repr([(*part.shape[1:], part.dtype) for part in parts])


def _identity_of(model: Any, staged: list[torch.Tensor]) -> Identity:
    """From the weights in memory, which the program may have changed since it loaded them."""
    content = hashlib.sha256()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        content.update(repr((name, tensor.shape, tensor.dtype)).encode())
        content.update(tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy())
    return Identity(
        model=model.config.model_type,
        weights=weights_version(content.digest(), model.config.to_dict()),
        dtype=str(model.dtype),
        kv_dtype=str(staged[0].dtype),
        block_size=_BLOCK,
        engine="library",
        engine_version=f"{transformers.__version__}/{torch.__version__}",
        attention_backend=f"{model.config._attn_implementation}-{model.device.type}",
        page_layout=_layout(staged),
    )
