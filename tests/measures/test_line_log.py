import json
import os
import resource
from collections import Counter

import pytest

from kvstore import line_log
from kvstore.errors import KVMeshError
from kvstore.line_log import DROPPED, LineLog
from testbed.fleets import wait_until


def test_a_log_is_private_and_follows_a_rotation(tmp_path):
    log = LineLog(str(path := tmp_path / "log"), Counter())
    log.append({"n": 1})
    wait_until(path.read_text)
    old = path.rename(tmp_path / "old")
    log.append({"n": 2})
    log.close()
    assert [json.loads(file.read_text())["n"] for file in (old, path)] == [1, 2]
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_path_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    with pytest.raises(KVMeshError, match=r"Cannot append to .*absent"):
        LineLog(str(tmp_path / "absent/log"), Counter())


def test_a_full_disk_costs_counted_lines_and_spoils_no_later_one(tmp_path):
    path, counters = tmp_path / "log", Counter()
    path.write_bytes(b"")
    os.truncate(path, size := 1 << 26)  # Sparse, and longer than any other file of this process.
    log, limits = LineLog(str(path), counters), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size + 12, limits[1]))
    try:
        for number in range(3):
            log.append({"n": number})
        wait_until(lambda: counters[DROPPED] == 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    log.append({"n": 3})
    log.close()
    assert path.read_bytes()[size:] == b'{"n":0}\n{"n"\n{"n":3}\n'


def test_a_hung_disk_holds_up_nobody_and_takes_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(line_log, "_WAITING_BYTES", 1 << 20)
    monkeypatch.setattr(line_log, "_CLOSE_SECONDS", 0.1)
    os.mkfifo(path := tmp_path / "pipe")
    never_read = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    log = LineLog(str(path), counters := Counter())
    for _ in range(1000):
        log.append("x" * 10_000)
    log.close()
    assert counters[DROPPED] > 700
    os.close(never_read)
