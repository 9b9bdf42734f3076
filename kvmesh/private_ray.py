"""A Ray cluster for one fleet, which listens only on loopback and contacts nobody."""

import contextlib
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from kvstore.errors import KVMeshError
from kvstore.network import LOOPBACK

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:9/",
    # Otherwise Ray finds this host's address by way of a public DNS server, and binds to it.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_DEDUP_LOGS": "0",
    # Replicas preallocate their tiers. Ray's monitor would take that for a leak.
    "RAY_memory_monitor_refresh_ms": "0",
    # Ray would run replicas at a niceness of 15, where any other busy process starves them.
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# The least that Ray allows. Nothing of kvmesh's goes through the object store.
_OBJECT_STORE_BYTES = 80 << 20


@contextlib.contextmanager
def private_ray() -> Iterator[ModuleType]:
    """Gives the `ray` module, which must not be imported before the settings are in place.

    Ray's processes get a home folder of their own, so actors need the real `HOME` passed in.
    """
    os.environ.update(_SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex())
    try:
        import ray
    except ModuleNotFoundError:
        raise KVMeshError(
            "Ray is not installed: install it, or run `kvmesh worker` and `kvmesh router`."
        ) from None

    # Ray's socket paths must fit in 107 bytes, which rules out a long TMPDIR.
    with tempfile.TemporaryDirectory(
        prefix="kvmesh-", dir="/tmp", ignore_cleanup_errors=True
    ) as home:
        # With this file present, Ray does not ask cloud metadata servers where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            # Ray puts the current folder on its workers' path, where a user's `worker.py` may be.
            with (
                patch.dict(os.environ, HOME=home, PYTHONPATH=_import_path()),
                contextlib.chdir(home),
            ):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _temp_dir=home,
                )
            signal.signal(signal.SIGTERM, on_terminate)
            yield ray
        finally:
            ray.shutdown(wait_for_processes=True)


def _import_path() -> str:
    """This process's, since packages under the real home folder would not be found otherwise."""
    return os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
