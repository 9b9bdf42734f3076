import contextlib
import errno
import ipaddress
import socket
from pathlib import Path

import psutil

from kvstore.errors import KVMeshError

LOOPBACK = "127.0.0.1"
ANY_HOST = ("auto", "0.0.0.0", "::")
_CONNECT_SECONDS = 5


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Take a port. Servers do this first, so that a taken one fails before a slow start."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            advice = f"Port {port} is taken: stop what uses it, or choose another with {flag}."
        else:
            advice = f"Cannot listen on {join_address(host, port)}: check --host and {flag}."
        raise KVMeshError(advice) from None


def free_port() -> int:
    """For programs that cannot be handed a socket."""
    with listen(LOOPBACK, 0) as probe:
        return int(probe.getsockname()[1])


def url_of(listener: socket.socket) -> str:
    return "http://" + join_address(*listener.getsockname()[:2])


def reachable_url(listener: socket.socket, secure: bool, toward: str | None = None) -> str:
    """For other hosts, `toward` among them. A certificate names a host, so TLS goes by name."""
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname() if secure else own_address(toward, listener.family)
    return ("https://" if secure else "http://") + join_address(host, port)


def is_listening(host: str, port: int) -> bool:
    with contextlib.suppress(OSError, UnicodeError):
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
        return True
    return False


def address_toward(host: str, family: int = socket.AF_UNSPEC) -> str | None:
    """This machine's end of its route to `host`. Connecting a UDP socket sends nothing."""
    try:
        routes = socket.getaddrinfo(host, 9, family, socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return None
    for kind, *_, address in sorted(routes, key=lambda route: route[0] != socket.AF_INET):
        with contextlib.suppress(OSError), socket.socket(kind, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    return None


def own_address(toward: str | None, family: int = socket.AF_UNSPEC) -> str:
    """Where other hosts reach this one: on its route to `toward`, or else on its default route."""
    if (routed := toward and address_toward(toward, family)) and not is_loopback(routed):
        return routed
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    defaults = [route[0] for route in routes if route[1] == route[7] == "00000000"]
    interfaces, states = psutil.net_if_addrs(), psutil.net_if_stats()
    kind = family or socket.AF_INET
    for name in (*defaults, *(name for name in states if states[name].isup)):
        for entry in interfaces.get(name, ()):
            if entry.family == kind and not is_loopback(entry.address) and "%" not in entry.address:
                return entry.address
    return "::1" if kind == socket.AF_INET6 else LOOPBACK
