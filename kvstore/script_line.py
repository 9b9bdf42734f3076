"""Calls of one Redis script, pipelined on a connection of their own.

Going through redis-py's client and pool takes longer than the round trip itself.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hiredis import pack_command
from redis.asyncio import ConnectionPool
from redis.exceptions import RedisError

_SILENCE_SECONDS = 0.25


class _Call(NamedTuple):
    command: tuple[Any, ...]
    answer: asyncio.Future[Any]


class _Line(NamedTuple):
    digest: bytes
    writer: asyncio.StreamWriter
    silence: asyncio.Timeout

    def send(self, call: _Call) -> None:
        """It never waits. On a line that is failing it does nothing, as its reader finds out."""
        if not (self.writer.is_closing() or self.silence.expired()):
            command: tuple[Any, ...] = (b"EVALSHA", self.digest, *call.command)
            self.writer.write(pack_command(command))
            if self.silence.when() is None:
                self.expect(True)

    def expect(self, answer: bool) -> None:
        now = asyncio.get_running_loop().time()
        self.silence.reschedule(now + _SILENCE_SECONDS if answer else None)


class ScriptLine:
    def __init__(self, pool: ConnectionPool, script: str, on_loss: Callable[[str], None]) -> None:
        self._connection: Any = pool.make_connection()  # type: ignore[no-untyped-call]
        self._script, self._on_loss = script, on_loss
        self._calls: deque[_Call] = deque()
        self._line: _Line | None = None
        self._serving: asyncio.Task[None] | None = None

    async def call(self, keys: Sequence[str], argument: bytes, patience: float) -> Any:
        """None if there is no answer in time. Only a longer silence counts as losing Redis."""
        loop = asyncio.get_running_loop()
        self._calls.append(call := _Call((len(keys), *keys, argument), loop.create_future()))
        if self._line:
            self._line.send(call)
        elif self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        timer = loop.call_later(patience, _answer, call, None)
        try:
            return await call.answer
        finally:
            timer.cancel()

    async def close(self) -> None:
        if self._serving:
            self._serving.cancel()
            await asyncio.wait([self._serving])
        await self._connection.disconnect(nowait=True)

    async def _serve(self) -> None:
        while self._calls:
            was_good = False
            try:
                async with asyncio.timeout(_SILENCE_SECONDS) as silence:
                    self._line = line = await self._open(silence)
                    for call in self._calls:
                        line.send(call)
                    while True:
                        answer = await self._connection.read_response()
                        _answer(self._calls.popleft(), answer)
                        line.expect(bool(self._calls))
                        was_good = True
            except (RedisError, OSError) as error:
                # A connection that was good may only have been closed, or lost its script.
                if isinstance(error, TimeoutError) or not was_good:
                    self._on_loss(str(error) or f"no answer in {_SILENCE_SECONDS} s")
                    for call in self._calls:
                        _answer(call, None)
            finally:
                self._line = None
            await self._connection.disconnect(nowait=True)
            self._calls = deque(call for call in self._calls if not call.answer.done())

    async def _open(self, silence: asyncio.Timeout) -> _Line:
        connection = self._connection
        await connection.connect()  # Only this asks Sentinel where Redis is.
        await connection.send_command("SCRIPT", "LOAD", self._script)
        # redis-py's own way of sending waits while a frozen Redis's buffer is full.
        return _Line(await connection.read_response(), connection._writer, silence)


def _answer(call: _Call, value: object) -> None:
    if not call.answer.done():
        call.answer.set_result(value)
