"""Numbers in the flags of `simulate` and `experiment`, such as 0.5, 3x or 400k."""

import math
import re

from kvstore.errors import KVMeshError

_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}


def number(flag: str, text: str, least: float, most: float) -> float:
    parts = re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?)([kmg]?)x?", text.strip().lower())
    if not (parts and least <= (value := float(parts[1]) * _SUFFIXES[parts[2]]) <= most):
        raise KVMeshError(f"{flag} must be a number from {least:g} to {most:g}, not {text!r}.")
    return value


def whole(flag: str, text: str, least: int, most: int) -> int:
    if not math.isclose(value := number(flag, text, least, most), round(value)):
        raise KVMeshError(f"{flag} must be a whole number, not {text!r}.")
    return round(value)
