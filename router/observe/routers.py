"""Finding the other routers, and asking all of them for records."""

import asyncio
import contextlib
from typing import Annotated

import aiohttp
import msgspec
from redis.exceptions import RedisError, ResponseError

from kvstore.redis_client import connect, fleet_key
from router.observe.journal import KEPT, Journal
from router.observe.record import Record
from router.settings import RouterSettings

OWN_ROUTE = "/admin/requests/own"
_BEAT_SECONDS, _LIFETIME_SECONDS = 1.0, 6
_REDIS_SECONDS = 0.25
_ANSWER_TIMEOUT = aiohttp.ClientTimeout(total=10, sock_connect=1, sock_read=3)


class Wanted(msgspec.Struct):
    """Records by id, or else the latest."""

    ids: Annotated[list[str], msgspec.Meta(max_length=KEPT)] | None = None
    latest: Annotated[int, msgspec.Meta(ge=0, le=KEPT)] = 0
    with_blocks: bool = True


class Routers:
    def __init__(
        self, settings: RouterSettings, url: str, journal: Journal, session: aiohttp.ClientSession
    ) -> None:
        self.others: list[str] = []
        """While Redis is away, those last heard of."""
        self._url, self._journal, self._session = url, journal, session
        self._headers = {"Authorization": f"Bearer {settings.admin_key}"}
        self._redis = connect(settings.redis_url)
        self._key = fleet_key(settings.redis_url, "routers")
        self._redis_answers = True

    async def run(self) -> None:
        while True:
            await self._beat()
            await asyncio.sleep(_BEAT_SECONDS)

    async def close(self) -> None:
        with contextlib.suppress(RedisError, OSError):
            async with asyncio.timeout(_REDIS_SECONDS):
                await self._redis.zrem(self._key, self._url)
        await self._redis.aclose()

    async def own(self, wanted: Wanted) -> list[Record]:
        if wanted.ids is not None:
            return await self._journal.get(wanted.ids)
        await self._journal.settled()
        records = self._journal.latest(wanted.latest)
        if wanted.with_blocks:
            return records
        return [msgspec.structs.replace(r, block_ids=None) if r.block_ids else r for r in records]

    async def everyones(self, wanted: Wanted) -> tuple[list[Record], list[str]]:
        """The records, and the routers that did not answer."""
        records = await self.own(wanted)
        if wanted.ids is not None:
            found = {record.id for record in records}
            if not (rest := [name for name in wanted.ids if name not in found]):
                return records, []
            wanted = Wanted(rest)
        if self._redis_answers:
            await self._beat()  # One may have started since the last.
        others, unreachable = self.others, []
        answers = await asyncio.gather(*(self._ask(url, wanted) for url in others))
        for url, answer in zip(others, answers, strict=True):
            records += answer or []
            unreachable += [url] * (answer is None)
        # A router can be listed under two names.
        return list({record.id: record for record in records}.values()), unreachable

    async def _ask(self, url: str, wanted: Wanted) -> list[Record] | None:
        try:
            async with self._session.post(
                url + OWN_ROUTE,
                data=msgspec.json.encode(wanted),
                headers=self._headers,
                timeout=_ANSWER_TIMEOUT,
                raise_for_status=True,
            ) as answer:
                return msgspec.json.decode(await answer.read(), type=list[Record])
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None

    async def _beat(self) -> None:
        """Expiry follows Redis's clock, so the hosts' clocks need not agree."""
        try:
            async with asyncio.timeout(_REDIS_SECONDS):
                members = await self._renew()
        except (RedisError, OSError):
            self._redis_answers = False
            return
        self._redis_answers = True
        self.others = sorted({url.decode(errors="replace") for url in members} - {self._url})

    async def _renew(self) -> list[bytes]:
        now, _ = await self._redis.time()
        async with self._redis.pipeline() as batch:
            batch.zadd(self._key, {self._url: now + _LIFETIME_SECONDS})
            batch.zremrangebyscore(self._key, "-inf", now)
            batch.zremrangebyscore(self._key, now + 2 * _LIFETIME_SECONDS, "+inf")
            batch.expire(self._key, _LIFETIME_SECONDS)
            batch.zrange(self._key, 0, -1)
            try:
                members: list[bytes] = (await batch.execute())[-1]
            except ResponseError:  # Junk has taken the name.
                await self._redis.delete(self._key)
                raise
        return members
