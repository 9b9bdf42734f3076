"""Digests of what a prompt's token ids do not show: images, other media, and embeddings."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from kvstore.identity import digest

Extra = tuple[int, bytes]
# Far more items than vLLM's caches hold.
_REMEMBERED_IDS = 1 << 17


class Media:
    """An item enters a key by its content, never by its id, which a client may choose.

    vLLM's own caches do go by the id. So once an id has come with two contents, there is no
    telling which of them a step saw, and it bypasses the store.
    """

    def __init__(self) -> None:
        self._contents: OrderedDict[str, bytes | None] = OrderedDict()

    def extras(self, features: list[Any]) -> list[Extra] | None:
        """Call it for every request, in order of arrival. None if any content is in doubt."""
        extras = []
        for feature in features:
            place = feature.mm_position
            if content := self._content(feature):
                shape = (feature.modality, place.length, _tensors_digest(place.is_embed))
                extras.append((place.offset, digest("media", (shape, content))))
        return extras if len(extras) == len(features) else None

    def unambiguous(self, features: list[Any]) -> bool:
        return all(self._contents.get(feature.identifier) for feature in features)

    def _content(self, feature: Any) -> bytes | None:
        name = feature.identifier
        if getattr(feature, "is_metadata_only", False):  # Its content comes from elsewhere.
            content = None
        elif feature.data is None:  # vLLM reuses what it has under that id.
            content = self._contents.get(name)
        else:
            fields = {key: _tensors_digest(field.data) for key, field in feature.data.items()}
            content = digest("fields", fields)
        self._contents[name] = content if self._contents.get(name, content) == content else None
        self._contents.move_to_end(name)
        if len(self._contents) > _REMEMBERED_IDS:
            self._contents.popitem(last=False)
        return self._contents[name]


def embedding_extras(
    embeddings: torch.Tensor, is_token: list[bool] | None, block_size: int
) -> Iterator[Extra]:
    """One for each block, so that prompts which begin alike share their first blocks."""
    for start in range(0, len(embeddings), block_size):
        rows = slice(start, start + block_size)
        mask = is_token and list(is_token[rows])
        yield start, digest("embeddings", (_tensors_digest(embeddings[rows]), mask))


def _tensors_digest(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_tensors_digest(part) for part in value]
    if not isinstance(value, torch.Tensor):
        return value
    raw = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return str(value.dtype), list(value.shape), hashlib.sha256(raw.data).digest()
