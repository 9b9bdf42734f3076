"""One replica, as a plain process or a Ray actor runs it."""

import contextlib
from collections.abc import AsyncIterator

from kvstore.network import listen, url_of
from worker.settings import WorkerSettings


@contextlib.asynccontextmanager
async def replica(settings: WorkerSettings) -> AsyncIterator[str]:
    """Serves at the URL given while the block runs."""
    with listen(settings.store.host, settings.port) as listener:
        from worker.builtin.replica import builtin_replica  # Takes seconds, so after the port.

        async with builtin_replica(settings, listener):
            yield url_of(listener)
