"""A vLLM request's keys, or the reason why it has none."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kvstore.identity import Identity
from kvstore.keys import BlockChain
from kvstore.vllm.adapters import Adapters
from kvstore.vllm.media import Extra, Media, embedding_extras

_UNSURE_ADAPTER = "an adapter whose bytes are not known"
_UNSURE_MEDIA = "media whose content is not known"


class Keys:
    def __init__(self, identity: Identity, config: Any) -> None:
        self._identity = identity
        self.adapters, self._media = Adapters(), Media()
        media = config.model_config.multimodal_config
        # With any of these, the content that the scheduler sees does not settle the KV.
        self._media_is_plain = media is None or not (
            media.mm_processor_cache_type == "shm"
            or media.video_pruning_rate
            or media.mm_encoder_attn_dtype
            or config.ec_transfer_config
        )
        # One thread, because `Media` must see requests in order.
        self._digests = ThreadPoolExecutor(1, "kvmesh-digest")

    def close(self) -> None:
        self._digests.shutdown(cancel_futures=True)

    def chain(self, request: Any) -> Future[BlockChain | str]:
        """Tokens are hashed at once. Adapters, media and embeddings take too long for that."""
        tokens = request.all_token_ids[:]
        if request.lora_request or request.mm_features or request.prompt_embeds is not None:
            # Copies, since vLLM may let go of the content meanwhile.
            features = [copy.copy(feature) for feature in request.mm_features]
            return self._digests.submit(
                self._chain, request, tokens, features, request.prompt_embeds
            )
        done: Future[BlockChain | str] = Future()
        done.set_result(self._chain(request, tokens, [], None))
        return done

    def doubt(self, request: Any) -> str:
        """After a step: why its KV may not be what the request's keys say, if it may not."""
        if request.lora_request and not self.adapters.ran_as_verified(request.lora_request):
            return _UNSURE_ADAPTER
        if request.mm_features and not self._media.unambiguous(request.mm_features):
            return _UNSURE_MEDIA
        return ""

    def _chain(
        self, request: Any, tokens: list[int], features: list[Any], embeddings: Any
    ) -> BlockChain | str:
        extras: list[Extra] | None = self._media.extras(features)
        adapter = self.adapters.verify(request.lora_request) if request.lora_request else ""
        if extras is None or (features and not self._media_is_plain):
            return _UNSURE_MEDIA
        if request.resumable:
            return "a prompt that is streamed in"
        if adapter is None:
            return _UNSURE_ADAPTER
        if embeddings is not None:
            size = self._identity.block_size
            extras += embedding_extras(embeddings, request.prompt_is_token_ids, size)
        return BlockChain(
            self._identity.for_request(request.cache_salt or "", adapter), tokens, extras
        )
