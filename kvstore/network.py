import errno
import ipaddress
import socket

from kvstore.errors import KVMeshError

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    """Take a port. Servers do this first, so that a taken one fails before a slow start."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            advice = f"Port {port} is taken: stop what uses it, or choose another with --port."
        else:
            advice = f"Cannot listen on {join_address(host, port)}: check --host and --port."
        raise KVMeshError(advice) from None


def free_port() -> int:
    """For programs that cannot be handed a socket."""
    with listen(LOOPBACK, 0) as probe:
        return int(probe.getsockname()[1])


def url_of(listener: socket.socket) -> str:
    return "http://" + join_address(*listener.getsockname()[:2])


def reachable_url(listener: socket.socket, secure: bool) -> str:
    """For other hosts: a listener on every address goes by this host's name."""
    host, port = listener.getsockname()[:2]
    everywhere = ipaddress.ip_address(host).is_unspecified
    scheme = "https://" if secure else "http://"
    return scheme + join_address(socket.gethostname() if everywhere else host, port)
