"""Reading Mooncake traces and logs of OpenAI requests, and saving either as a trace."""

import hashlib
from array import array
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from kvstore.errors import KVMeshError
from router.conversation import Prompt
from router.prompts import Tokens

MOONCAKE_BLOCK = 512
LOG_BLOCK = 64
_DEFAULT_ANSWER = 256
_Length = Annotated[int, Meta(ge=0, le=1 << 26)]
_Time = Annotated[float, Meta(ge=0, le=1e15)]
Tokenise = Callable[[Prompt], Tokens]


class Line(msgspec.Struct, omit_defaults=True):
    """Mooncake's format. Equal ids mean an equal prefix, and the last block may be partial."""

    timestamp: _Time
    """Milliseconds."""
    input_length: Annotated[int, Meta(ge=1, le=1 << 26)]
    output_length: _Length
    hash_ids: list[int]
    tenant: str | int | None = None
    adapter: str | int | None = None
    block_size: Annotated[int, Meta(ge=1, le=1 << 20)] | None = None


class _Usage(msgspec.Struct):
    completion_tokens: _Length | None = None


class _Logged(Prompt):
    """An OpenAI request, with or without a wrapper that says more about it."""

    body: "_Logged | None" = None
    request: "_Logged | None" = None
    timestamp: _Time | datetime | None = None
    tenant: str | int | None = None
    adapter: str | int | None = None
    model: str = ""
    cache_salt: str | None = None
    usage: _Usage | None = None
    output_length: _Length | None = None
    max_completion_tokens: _Length | None = None
    max_tokens: _Length | None = None


class Request(NamedTuple):
    arrival: float
    tokens: int
    answer_tokens: int
    keys: list[bytes]
    tenant: str = ""
    adapter: str = ""


class Trace(NamedTuple):
    lines: list[Line]
    block_size: int

    def requests(self) -> list[Request]:
        """In order of arrival. Tenants and adapters share no blocks, whatever their ids."""
        lines = sorted(self.lines, key=lambda line: line.timestamp)
        numbers: dict[tuple[bytes, int], bytes] = {}
        requests = []
        for line in lines:
            tenant, adapter = _name(line.tenant), _name(line.adapter)
            key, keys = msgspec.json.encode((tenant, adapter)), []
            for block in line.hash_ids:
                keys.append(key := numbers.setdefault((key, block), b"%d" % len(numbers)))
            arrival = (line.timestamp - lines[0].timestamp) / 1e3
            answer = max(line.output_length, 1)
            requests.append(Request(arrival, line.input_length, answer, keys, tenant, adapter))
        return requests

    def save(self, path: Path) -> None:
        size = None if self.block_size == MOONCAKE_BLOCK else self.block_size
        lines = [msgspec.structs.replace(line, block_size=size) for line in self.lines]
        write_file(path, msgspec.json.Encoder().encode_lines(lines))


def write_file(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise KVMeshError(f"Cannot write {path}: {error.strerror}.") from None


def read_trace(path: Path, block_size: int | None, tokenise: Tokenise) -> Trace:
    lines: list[Line] = []
    log: _Log | None = None
    for number, text in _numbered(path):
        try:
            if not lines and not {"hash_ids", "input_length"} & _fields(text):
                block_size = block_size or LOG_BLOCK
                log = _Log(block_size, tokenise)
            line = log.convert(text) if log else msgspec.json.decode(text, type=Line)
            block_size = block_size or line.block_size or MOONCAKE_BLOCK
            _check_blocks(line, block_size)
        except (ValueError, RecursionError) as error:
            raise KVMeshError(f"{path}, line {number}: {error}") from None
        lines.append(line)
    if not (lines and block_size):
        raise KVMeshError(f"{path} has no requests.")
    return Trace(lines, block_size)


def _numbered(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if text := text.removeprefix(b"\xef\xbb\xbf").strip():
                    yield number, text
    except OSError as error:
        raise KVMeshError(f"Cannot read {path}: {error.strerror}.") from None


def _fields(text: bytes) -> set[str]:
    return set(msgspec.json.decode(text, type=dict[str, Any]))


def _check_blocks(line: Line, size: int) -> None:
    if line.block_size not in (None, size):
        raise ValueError(f"its block_size is {line.block_size}, but the trace's is {size}")
    if len(line.hash_ids) > -(-line.input_length // size):
        raise ValueError(
            f"{len(line.hash_ids)} hash_ids are too many for {line.input_length} tokens "
            f"in blocks of {size}: give --block-size"
        )


def _name(value: str | int | None) -> str:
    return "" if value is None else str(value)


class _Log:
    """Numbers blocks in order of appearance, so that a saved trace holds nothing of a prompt."""

    def __init__(self, block_size: int, tokenise: Tokenise) -> None:
        self._block_size, self._tokenise = block_size, tokenise
        self._ids: dict[bytes, int] = {}
        self._last = -1e3

    def convert(self, text: bytes) -> Line:
        outer = msgspec.json.decode(text, type=_Logged)
        request = outer.body or outer.request or outer
        tokens, more = self._tokenise(request)
        if not (tokens or more):
            raise ValueError("it has neither hash_ids nor a usable prompt or messages")
        answers = (
            outer.usage and outer.usage.completion_tokens,
            outer.output_length,
            request.max_completion_tokens,
            request.max_tokens,
        )
        answer = next((length for length in answers if length), _DEFAULT_ANSWER)
        running = hashlib.sha256(msgspec.json.encode((request.model, request.cache_salt)))
        ids = []
        for start in range(0, len(tokens), self._block_size):
            running.update(array("I", tokens[start : start + self._block_size]))
            ids.append(self._ids.setdefault(running.digest(), len(self._ids)))
        self._last = self._milliseconds(outer.timestamp)
        return Line(self._last, len(tokens) + more, answer, ids, outer.tenant, outer.adapter)

    def _milliseconds(self, stamp: float | datetime | None) -> float:
        if stamp is None:
            return self._last + 1e3
        if isinstance(stamp, datetime):
            return 1e3 * stamp.timestamp()
        is_unix_seconds = 1e9 <= stamp < 1e11
        return 1e3 * stamp if is_unix_seconds else stamp
