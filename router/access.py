"""Who is calling. Only credentials decide: nothing in a body or another header does."""

import hmac
from typing import NamedTuple

from aiohttp import web

from kvstore import http
from kvstore.http import ApiError
from kvstore.identity import OPEN_TENANT
from kvstore.network import is_loopback
from router.control.record import KEY_ID_LENGTH, ControlRecord, key_digest
from router.settings import RouterSettings

ADMIN_TENANT = "admin"
ADMIN_HEADER = "x-kvmesh-admin-key"


class Caller(NamedTuple):
    tenant: str
    may_pin: bool


class Access:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._record: ControlRecord | None = None
        self._keys: dict[str, tuple[str, str]] = {}
        self._is_open = False

    def caller(self, call: web.Request, record: ControlRecord) -> Caller:
        self._index(record)
        if self._is_open:
            return Caller(OPEN_TENANT, True)
        # Anthropic's clients send the key in a header of their own.
        key = http.bearer(call) or _header(call, "x-api-key")
        if self._is_admin_key(key):
            return Caller(ADMIN_TENANT, True)
        # The lookup is by digest, so its timing tells nothing of any key.
        presented = key_digest(key)
        known, tenant = self._keys.get(presented[:KEY_ID_LENGTH], ("", ""))
        if not (key and hmac.compare_digest(known, presented)):
            raise ApiError(401, "The API key is missing, unknown or revoked.", "invalid_api_key")
        return Caller(tenant, self._is_admin_key(_header(call, ADMIN_HEADER)))

    def require_admin(self, call: web.Request, record: ControlRecord) -> None:
        self._index(record)
        if self.require_admin_key(call):
            return
        if not self._is_open:
            raise ApiError(403, "With tenants, start the router with KVMESH_ADMIN_KEY to use this.")
        # A browser sends Origin across sites, and a rebound DNS name shows in Host.
        if "Origin" in call.headers or not is_loopback(_host(call)):
            raise ApiError(403, "Without KVMESH_ADMIN_KEY, only local programs may use this.")

    def require_admin_key(self, call: web.Request) -> bool:
        """False if this router has none."""
        http.require_key(call, self._settings.admin_key, "KVMESH_ADMIN_KEY")
        return bool(self._settings.admin_key)

    def _is_admin_key(self, key: bytes) -> bool:
        return bool(key) and hmac.compare_digest(key, self._settings.admin_key.encode())

    def _index(self, record: ControlRecord) -> None:
        if record is not self._record:
            self._record = record
            self._keys = {key[:KEY_ID_LENGTH]: (key, name) for key, name in record.keys().items()}
            self._is_open = not (record.tenants() or self._settings.tenants)


def _header(call: web.Request, name: str) -> bytes:
    return call.headers.get(name, "").strip().encode(errors="replace")


def _host(call: web.Request) -> str:
    try:
        return call.url.host or ""
    except ValueError:
        return ""
