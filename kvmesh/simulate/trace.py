"""Reading Mooncake traces, OpenAI requests and routers' records, and saving any as a trace."""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from kvstore.errors import KVMeshError
from router.conversation import Prompt
from router.observe.record import Record, trace_line
from router.prompts import Tokens

MOONCAKE_BLOCK = 512
LOG_BLOCK = 64
_DEFAULT_ANSWER = 256
_Length = Annotated[int, Meta(ge=0, le=1 << 26)]
_Time = Annotated[float, Meta(ge=0, le=1e15)]
Tokenise = Callable[[Prompt], Tokens]
T = TypeVar("T")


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
    timestamp: _Time | str | None = None
    tenant: str | int | None = None
    adapter: str | int | None = None
    model: str = ""
    cache_salt: str | None = None
    usage: _Usage | None = None
    output_length: _Length | None = None
    max_completion_tokens: _Length | None = None
    max_tokens: _Length | None = None


_WRAPPER_FIELDS = ("timestamp", "tenant", "adapter", "usage", "output_length", "url", "response")


class Logged(NamedTuple):
    """A request as it can be sent again."""

    line: int
    route: str
    body: dict[str, Any]
    knows_answer: bool
    """Whether the log says how long its answer really was."""


class Request(NamedTuple):
    arrival: float
    tokens: int
    answer_tokens: int
    keys: list[bytes]
    tenant: str = ""
    adapter: str = ""
    logged: Logged | None = None
    model: str = ""


class Trace(NamedTuple):
    lines: list[Line]
    block_size: int
    logged: Sequence[Logged] = ()
    """For each line, if it is a log and they were asked for."""

    def requests(self) -> list[Request]:
        """In order of arrival. Tenants and adapters share no blocks, whatever their ids."""
        lines = sorted(zip_longest(self.lines, self.logged), key=lambda pair: pair[0].timestamp)
        numbers: dict[tuple[bytes, int], bytes] = {}
        requests = []
        for line, logged in lines:
            tenant, adapter = _name(line.tenant), _name(line.adapter)
            key, keys = msgspec.json.encode((tenant, adapter)), []
            for block in line.hash_ids:
                keys.append(key := numbers.setdefault((key, block), b"%d" % len(numbers)))
            arrival = (line.timestamp - lines[0][0].timestamp) / 1e3
            answer = max(line.output_length, 1)
            model = logged.body.get("model", "") if logged else ""
            requests.append(
                Request(arrival, line.input_length, answer, keys, tenant, adapter, logged, model)
            )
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


def read_trace(
    path: Path, block_size: int | None, tokenise: Tokenise, keep_bodies: bool = False
) -> Trace:
    lines: list[Line] = []
    logged: list[Logged] = []
    convert: Callable[[str], Line | None] | None = None
    is_log = False
    for number, text in _numbered(path):
        try:
            if convert is None:
                fields = _fields(text)
                if "prefix_group" in fields:
                    convert = _from_record
                elif is_log := not {"hash_ids", "input_length"} & fields:
                    block_size = block_size or LOG_BLOCK
                    convert = _Log(block_size, tokenise).convert
                else:
                    convert = partial(_decode, kind=Line)
            if not (line := convert(text)):
                continue
            block_size = block_size or line.block_size or MOONCAKE_BLOCK
            _check_blocks(line, block_size)
            if is_log and keep_bodies:
                logged.append(_as_sent(number, text))
        except (ValueError, RecursionError) as error:
            raise KVMeshError(f"{path}, line {number}: {error}") from None
        lines.append(line)
    if not (lines and block_size):
        hint = " with block ids: start the router with --record-blocks" if convert else ""
        raise KVMeshError(f"{path} has no requests{hint}.")
    return Trace(lines, block_size, logged)


def _numbered(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8") as file:
            for number, text in enumerate(file, 1):
                # Files that were joined have a byte-order mark at the start of each.
                if text := text.removeprefix("\ufeff").strip():
                    yield number, text
    except OSError as error:
        raise KVMeshError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise KVMeshError(f"{path} is not UTF-8 text: unpack it, or save it as UTF-8.") from None


def _decode(text: str, kind: type[T]) -> T:
    """Dataframes and log stores write 12 as 12.0 or "12"."""
    return msgspec.json.decode(text, type=kind, strict=False)


def _fields(text: str) -> set[str]:
    if text.startswith("[") or text == "{":
        raise ValueError("it must have one whole JSON object on each line, as `jq -c` writes")
    return set(_decode(text, dict[str, Any]))


def _from_record(text: str) -> Line | None:
    """A line of a router's --request-log."""
    fields = trace_line(_decode(text, Record))
    return msgspec.convert(fields, Line) if fields else None


def _check_blocks(line: Line, size: int) -> None:
    if line.block_size not in (None, size):
        raise ValueError(f"its block_size is {line.block_size}, but the trace's is {size}")
    if len(line.hash_ids) > -(-line.input_length // size):
        raise ValueError(
            f"{len(line.hash_ids)} hash_ids are too many for {line.input_length} tokens "
            f"in blocks of {size}: give --block-size"
        )


def _as_sent(number: int, text: str) -> Logged:
    outer = msgspec.json.decode(text)
    bare = {name: value for name, value in outer.items() if name not in _WRAPPER_FIELDS}
    body = outer.get("body") or outer.get("request") or bare
    if "messages" in body:
        is_anthropic = "system" in body or str(outer.get("url")).endswith("/v1/messages")
        route = "/v1/messages" if is_anthropic else "/v1/chat/completions"
    else:
        route = "/v1/responses" if "input" in body else "/v1/completions"
    answer = (outer.get("usage") or {}).get("completion_tokens") or outer.get("output_length")
    return Logged(number, route, body, bool(answer))


def _name(value: str | int | None) -> str:
    return "" if value is None else str(value)


class _Log:
    """Numbers blocks in order of appearance, so that a saved trace holds nothing of a prompt."""

    def __init__(self, block_size: int, tokenise: Tokenise) -> None:
        self._block_size, self._tokenise = block_size, tokenise
        self._ids: dict[bytes, int] = {}
        self._last = -1e3

    def convert(self, text: str) -> Line:
        outer = _decode(text, _Logged)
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

    def _milliseconds(self, stamp: float | str | None) -> float:
        if stamp is None:
            return self._last + 1e3
        if isinstance(stamp, str) and not stamp.replace(".", "", 1).isdecimal():
            try:
                when = msgspec.convert(stamp, datetime)
            except msgspec.ValidationError:
                raise ValueError(f"its timestamp {stamp[:40]!r} is not in RFC 3339") from None
            return 1e3 * when.replace(tzinfo=when.tzinfo or UTC).timestamp()
        number: float = msgspec.convert(stamp, _Time, strict=False)
        is_unix_seconds = 1e9 <= number < 1e11
        return 1e3 * number if is_unix_seconds else number
