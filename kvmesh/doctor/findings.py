from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    """A warning makes sharing slow or partial. An error makes it impossible."""
    check: str
    found: str
    advice: str = ""


def ok(check: str, found: str) -> Finding:
    return Finding("ok", check, found)


def warning(check: str, found: str, advice: str) -> Finding:
    return Finding("warning", check, found, advice)


def error(check: str, found: str, advice: str) -> Finding:
    return Finding("error", check, found, advice)


SLOW_TRANSPORT_ADVICE = (
    "Unset a UCX_TLS or UCX_NET_DEVICES that rules the better transport out. Containers must "
    "share their IPC and process namespaces, and need /dev/infiniband for RDMA."
)
