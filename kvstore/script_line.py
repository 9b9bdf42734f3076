"""Calls of one Redis script, pipelined on a connection of their own.

Going through redis-py's client and pool takes longer than the round trip itself.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from redis.asyncio import ConnectionPool
from redis.exceptions import RedisError

_SILENCE_SECONDS = 0.25


class _Call(NamedTuple):
    command: tuple[Any, ...]
    answer: asyncio.Future[Any]


class ScriptLine:
    def __init__(self, pool: ConnectionPool, script: str, on_loss: Callable[[str], None]) -> None:
        self._connection: Any = pool.make_connection()  # type: ignore[no-untyped-call]
        self._script, self._on_loss = script, on_loss
        self._unsent: list[_Call] = []
        self._wanted = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None

    async def call(self, keys: Sequence[str], argument: bytes, patience: float) -> Any:
        """None if there is no answer in time. Only a longer silence counts as losing Redis."""
        loop = asyncio.get_running_loop()
        call = _Call((len(keys), *keys, argument), loop.create_future())
        self._unsent.append(call)
        self._wanted.set()
        if self._serving is None or self._serving.done():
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
        connection, digest = self._connection, None
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            calls, self._unsent = self._unsent, []
            was_good = digest is not None
            try:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    if digest is None:
                        await connection.connect()  # Only this asks Sentinel where Redis is.
                        await connection.send_command("SCRIPT", "LOAD", self._script)
                        digest = await connection.read_response()
                    commands = [("EVALSHA", digest, *call.command) for call in calls]
                    await connection.send_packed_command(connection.pack_commands(commands))
                    for call in calls:
                        _answer(call, await connection.read_response())
            except (RedisError, OSError) as error:
                await connection.disconnect(nowait=True)
                # A connection that was good may only have been closed, or lost its script.
                if was_good and not isinstance(error, TimeoutError):
                    self._unsent += [call for call in calls if not call.answer.done()]
                    self._wanted.set()
                else:
                    self._on_loss(str(error) or f"no answer in {_SILENCE_SECONDS} s")
                    for call in calls:
                        _answer(call, None)
                digest = None


def _answer(call: _Call, value: object) -> None:
    if not call.answer.done():
        call.answer.set_result(value)
