"""Passing vLLM's log on, and picking out of it why vLLM stopped."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from collections import deque

_DRAIN_SECONDS = 2
_ERROR = re.compile(r"(?:^|[ \]])(?:[\w.]+\.)?(\w*(?:Error|Exception): .+|error: .+)")
_DETAIL = re.compile(r" (?:Value error|Assertion failed), (.+?)(?: \[type=.*)?$")
# An outer process says only that an inner one failed.
_ECHOES = ("See root cause above", "See stack trace", "EngineDeadError", "validation error for")


class Output:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        self._lines: deque[str] = deque(maxlen=1000)
        # Its own copy, so that closing the process never waits for this reader.
        pipe = os.dup(process.stdout.fileno())
        self._reader = threading.Thread(target=self._forward, args=[pipe], daemon=True)
        self._reader.start()

    def cause(self) -> str:
        self._reader.join(_DRAIN_SECONDS)
        for line in reversed(list(self._lines)):
            found = _DETAIL.search(line) or _ERROR.search(line)
            if found and not any(echo in line for echo in _ECHOES):
                return found[1].strip()
        return ""

    def _forward(self, pipe: int) -> None:
        with open(pipe, errors="replace") as lines:
            for line in lines:
                self._lines.append(line.rstrip())
                # vLLM would stall on a full pipe if this thread ended.
                with contextlib.suppress(OSError, ValueError):
                    sys.stderr.write(line)
