"""A Redis server for one fleet: on loopback, with a password, and with nothing on disk."""

import contextlib
import secrets
import shutil
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

from kvstore.children import child_process, temporary_folder
from kvstore.errors import KVMeshError
from kvstore.network import LOOPBACK, free_port

_START_SECONDS = 10


class PrivateRedis(NamedTuple):
    url: str
    process: "subprocess.Popen[bytes]"


def redis_program() -> str:
    if program := shutil.which("redis-server") or shutil.which("valkey-server"):
        return program
    raise KVMeshError(
        "redis-server is not on PATH: install it (apt-get install redis-server), "
        "or give a running one with --redis URL."
    )


@contextlib.contextmanager
def private_redis(port: int = 0, password: str = "", settings: str = "") -> Iterator[PrivateRedis]:
    program, port, password = redis_program(), port or free_port(), password or secrets.token_hex()
    with temporary_folder("kvmesh-redis-") as folder:
        # In a private file, since other users can read a command line.
        config, output = folder / "redis.conf", folder / "output"
        config.write_text(
            f'bind {LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\n'
            f"lazyfree-lazy-expire yes\n{settings}"
        )
        url = f"redis://:{password}@{LOOPBACK}:{port}"
        with (
            output.open("wb") as log,
            child_process([program, str(config)], cwd=folder, stdout=log, stderr=log) as process,
        ):
            deadline = time.monotonic() + _START_SECONDS
            while b"Ready to accept connections" not in output.read_bytes():
                if process.poll() is not None or time.monotonic() > deadline:
                    last_words = " ".join(output.read_text().splitlines()[-2:])
                    raise KVMeshError(f"Redis did not start: {last_words}")
                time.sleep(0.02)
            yield PrivateRedis(url, process)
