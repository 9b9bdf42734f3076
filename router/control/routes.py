"""The admin routes that read or change the control record. A follower passes them on."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kvstore import http
from kvstore.adapters import version_in
from kvstore.http import ApiError
from kvstore.identity import OPEN_TENANT, owner_of
from kvstore.tasks import run_to_end
from router.access import ADMIN_TENANT, Access
from router.control.audit import audit
from router.control.controller import Controller
from router.control.followers import Poll
from router.control.record import KEY_ID_LENGTH, Adapter, ControlRecord, key_digest
from router.control.seat import DELIVER_ROUTE, FOLLOW_ROUTE, Seat, Wanted
from router.fleet import Fleet
from router.settings import RouterSettings

Name = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00-\x1f\x7f]{1,256}\Z")]
Source = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]{1,4096}\Z")]
Action = Callable[[Controller, bytes], Awaitable[object]]


class Named(msgspec.Struct):
    lora_name: Name


class Load(Named):
    lora_path: Source
    base_model: str | None = None
    tenants: list[str] | None = None


class Purge(msgspec.Struct, forbid_unknown_fields=True):
    tenant: str | None = None


class Sharing(Purge, kw_only=True):
    on: bool
    replica: str | None = None


class NewKey(msgspec.Struct, forbid_unknown_fields=True):
    tenant: Name


class OldKey(msgspec.Struct, forbid_unknown_fields=True):
    id: str


class Weights(msgspec.Struct, forbid_unknown_fields=True):
    source: Source


class Size(msgspec.Struct, forbid_unknown_fields=True):
    replicas: Annotated[int, msgspec.Meta(ge=1, le=4096)]


class ControlRoutes:
    def __init__(
        self,
        settings: RouterSettings,
        seat: Seat,
        access: Access,
        fleet: Fleet,
        session: aiohttp.ClientSession,
    ) -> None:
        self._settings, self._seat, self._access = settings, seat, access
        self._fleet, self._session = fleet, session
        self._rollout = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        posts: dict[str, Action] = {
            "/v1/load_lora_adapter": self._load,
            "/v1/unload_lora_adapter": self._unload,
            "/admin/adapters/rollback": self._rollback,
            "/admin/purge": self._purge,
            "/admin/sharing": self._sharing,
            "/admin/keys": self._add_key,
            "/admin/keys/revoke": self._revoke_key,
            "/admin/weights": self._update_weights,
            "/admin/scale": self._scale,
            "/admin/verify": self._verify,
            FOLLOW_ROUTE: self._follow,
            DELIVER_ROUTE: self._deliver,
        }
        return [
            *(web.post(path, self._handler(action)) for path, action in posts.items()),
            web.get("/admin/adapters", self._handler(self._adapters)),
            web.get("/admin/keys", self._handler(self._keys)),
        ]

    def _handler(self, action: Action) -> Handler:
        async def handle(call: web.Request) -> web.Response:
            self._access.require_admin(call, self._seat.record)
            body = await call.read() or b"{}"
            if not (controller := self._seat.controller):
                status, answer = await self._seat.ask_controller(call.method, call.path, body)
                return web.Response(body=answer, status=status, content_type="application/json")
            try:
                # A change is not left half made because its caller went away.
                return http.json_response(await run_to_end(action(controller, body)))
            except OSError as error:
                raise ApiError(507, f"Nothing was changed: {error}") from None

        return handle

    async def _load(self, controller: Controller, body: bytes) -> object:
        request, bases = http.decode(body, Load), sorted(self._fleet.models)
        name = request.lora_name
        if name in bases or version_in(name):
            raise ApiError(400, f"{name!r} is a model's name: choose another.", param="lora_name")
        if not bases:
            raise ApiError(503, "No replica is ready to check the adapter.")
        base = request.base_model or (bases[0] if len(bases) == 1 else "")
        if base not in bases:
            raise ApiError(400, f"Set `base_model` to one of: {', '.join(bases)}.")
        for tenant in request.tenants or ():
            _check_tenant(controller.record, tenant)
        loaded = await controller.load_adapter(name, request.lora_path, base, request.tenants)
        return _shown(name, loaded)

    async def _unload(self, controller: Controller, body: bytes) -> object:
        name = http.decode(body, Named).lora_name
        async with controller.change() as record:
            adapter = _adapter(record, name)
            del record.adapters[name]
        await controller.sweep()
        return _shown(name, adapter)

    async def _rollback(self, controller: Controller, body: bytes) -> object:
        name = http.decode(body, Named).lora_name
        async with controller.change() as record:
            adapter = _adapter(record, name)
            if not adapter.previous:
                raise ApiError(409, f"Adapter {name!r} has no earlier version.")
            adapter.version, adapter.previous = adapter.previous, adapter.version
        return _shown(name, adapter)

    async def _adapters(self, controller: Controller, body: bytes) -> object:
        return {"adapters": [_shown(*entry) for entry in controller.record.adapters.items()]}

    async def _purge(self, controller: Controller, body: bytes) -> object:
        tenant = http.decode(body, Purge).tenant
        async with controller.change() as record:
            if tenant is None:
                record.raise_fleet_epoch()
            else:
                _check_tenant(record, tenant)
                # It may have blocks of its own from before it joined a group.
                for owner in {record.owner(tenant), owner_of("tenant", tenant)}:
                    record.epochs[owner] = record.epochs.get(owner, 0) + 1
        return {"purged": tenant or "all"}

    async def _sharing(self, controller: Controller, body: bytes) -> object:
        request = http.decode(body, Sharing)
        async with controller.change() as record:
            replicas = {*record.unshared_replicas, *(r.id for r in self._fleet.replicas())}
            if request.tenant is not None and request.replica is not None:
                raise ApiError(400, "Name a tenant or a replica, not both.")
            if request.tenant is not None:
                _check_tenant(record, request.tenant)
                record.unshared_tenants.discard(request.tenant)
                record.unshared_tenants.update(() if request.on else [request.tenant])
            elif request.replica is None:
                record.sharing = request.on
                record.unshared_replicas = {} if request.on else record.unshared_replicas
            elif request.replica not in replicas:
                raise ApiError(404, f"No replica is named {request.replica[:200]!r}.")
            elif request.on:
                record.unshared_replicas.pop(request.replica, None)
            else:
                record.unshared_replicas[request.replica] = "switched off for this replica"
        return sharing_summary(record)

    async def _keys(self, controller: Controller, body: bytes) -> object:
        keys = controller.record.keys()
        return {"keys": [{"id": key[:KEY_ID_LENGTH], "tenant": keys[key]} for key in keys]}

    async def _add_key(self, controller: Controller, body: bytes) -> object:
        tenant, key = http.decode(body, NewKey).tenant, f"kvm-{secrets.token_urlsafe(32)}"
        if tenant in (OPEN_TENANT, ADMIN_TENANT):
            raise ApiError(400, f"The tenant name {tenant!r} is reserved.")
        if not self._settings.admin_key:
            raise ApiError(409, "Start the router with KVMESH_ADMIN_KEY before adding tenants.")
        digest = key_digest(key.encode())
        async with controller.change() as record:
            record.added_keys[digest] = tenant
        return {"id": digest[:KEY_ID_LENGTH], "tenant": tenant, "key": key}

    async def _revoke_key(self, controller: Controller, body: bytes) -> object:
        wanted = http.decode(body, OldKey).id
        async with controller.change() as record:
            keys = record.keys()
            if not (found := [key for key in keys if key[:KEY_ID_LENGTH] == wanted]):
                raise ApiError(404, "No valid key has that id: see `kvmesh key list`.")
            record.revoked_keys.update(found)
        return {"id": wanted, "tenant": keys[found[0]]}

    async def _update_weights(self, controller: Controller, body: bytes) -> object:
        source = http.decode(body, Weights).source
        if not self._settings.roll_weights:
            raise ApiError(409, "Only `kvmesh serve` replaces replicas: restart these one by one.")
        async with self._changing_replicas(controller):
            async with controller.change() as record:
                record.rolling = True
            await self._settings.roll_weights(source, controller.drain)
        return {"weights": {r.id: r.identity.weights for r in self._fleet.replicas() if r.ready}}

    async def _scale(self, controller: Controller, body: bytes) -> object:
        count = http.decode(body, Size).replicas
        if not self._settings.scale:
            raise ApiError(409, "Only `kvmesh serve` scales: start or stop workers yourself.")
        async with self._changing_replicas(controller):
            await self._settings.scale(count, controller.drain)
        return {"replicas": count}

    @contextlib.asynccontextmanager
    async def _changing_replicas(self, controller: Controller) -> AsyncIterator[None]:
        if self._rollout.locked():
            raise ApiError(409, "Another weight update or scaling is under way.")
        async with self._rollout:
            try:
                yield
            finally:
                async with controller.change() as record:
                    record.rolling, record.draining = False, None

    async def _verify(self, controller: Controller, body: bytes) -> object:
        return await audit(controller, self._seat, self._fleet, self._session)

    async def _follow(self, controller: Controller, body: bytes) -> object:
        return await controller.answer(http.decode(body, Poll))

    async def _deliver(self, controller: Controller, body: bytes) -> object:
        wanted = http.decode(body, Wanted)
        for replica in self._fleet.replicas():
            if replica.card.incarnation == wanted.incarnation and wanted.version.isalnum():
                if error := await controller.delivery.put(replica, wanted.version):
                    raise error
                return {}
        raise ApiError(503, "The controller has not seen that replica yet.")


def sharing_summary(record: ControlRecord) -> dict[str, object]:
    return {
        "on": record.sharing,
        "off_for_tenants": sorted(record.unshared_tenants),
        "off_for_replicas": record.unshared_replicas,
    }


def _shown(name: str, adapter: Adapter) -> dict[str, Any]:
    return {"name": name, **msgspec.structs.asdict(adapter)}


def _adapter(record: ControlRecord, name: str) -> Adapter:
    if name not in record.adapters:
        raise ApiError(404, f"No adapter is named {name!r}.", param="lora_name")
    return record.adapters[name]


def _check_tenant(record: ControlRecord, tenant: str) -> None:
    if tenant not in {OPEN_TENANT, ADMIN_TENANT, *record.tenants()}:
        raise ApiError(404, f"No tenant is named {tenant[:200]!r}.")
