"""A fleet with every credential and TLS on, and input past each limit."""

import asyncio
import gzip
import json
import ssl
import subprocess
import urllib.error
import urllib.request

import grpc
import pytest

from kvmesh.private_redis import PrivateRedis, private_redis
from kvstore import tls
from kvstore.http import MAX_BODY_BYTES
from kvstore.index import Index
from kvstore.network import free_port
from kvstore.rpc import ReplicaCaller
from kvstore.stubs.kvmesh_pb2 import AdapterPart, Empty, LeaseRequest
from router import limits
from testbed.fleets import Fleet

KEY = "tenant-s3cret"
SECRETS = {"KVMESH_ADMIN_KEY": "admin-s3cret", "KVMESH_CLUSTER_SECRET": "cluster-s3cret"}


@pytest.fixture(scope="module")
def fleet(tiny_model, flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secure")
    cert, key, config, log = (folder / name for name in ("cert.pem", "key.pem", "toml", "log"))
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kvmesh"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    config.write_text(
        f'tls_cert = "{cert}"\ntls_key = "{key}"\n[tenants.acme]\napi_keys = ["{KEY}"]'
    )
    files, port = {tls.CERT: str(cert), tls.KEY: str(key), tls.CA: str(cert)}, free_port()
    secure = (
        f"port 0\ntls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-auth-clients no\n"
    )
    with (
        log.open("wb") as output,
        pytest.MonkeyPatch.context() as patch,
        Fleet(**SECRETS, **files) as fleet,
    ):
        patch.setenv(tls.CA, str(cert))
        fleet.url, fleet.tls = (
            fleet.url.replace("http", "https"),
            ssl.create_default_context(cafile=cert),
        )
        redis = fleet.enter_context(private_redis(0, "redis-s3cret", secure))
        url = f"rediss://:redis-s3cret@127.0.0.1:{port}?ssl_ca_certs={cert}"
        fleet.redis, fleet.environment["KVMESH_REDIS"] = PrivateRedis(url, redis.process), url
        logged = {"stdout": output, "stderr": output}
        fleet.start("router", "router", "--port", fleet.port, "--config", config, **logged)
        for name in "ab":
            fleet.start_worker(name, tiny_model, *flags, "--enable-lora", **logged)
        fleet.wait_ready("ab")
        yield fleet
        commands = [p.cmdline() for name in fleet.processes for p in fleet.process_tree(name)]
        assert "s3cret" not in f"{commands} {fleet.command('status', '--json')}"
        redis.process.kill()
    assert "s3cret" not in log.read_text()
    assert "\nTraceback" not in log.read_text()  # vLLM prints its own after a prefix.


def call_store(fleet, method, request, secret="cluster-s3cret"):
    async def call():
        index = Index(fleet.redis.url)
        card = (await index.members())[0]
        await index.close()
        caller = ReplicaCaller(card, secret)
        async with caller.channel:
            raw = caller.channel.unary_unary(f"/kvmesh.Replica/{method}")
            try:
                await raw(request, metadata=caller.metadata, timeout=10)
            except grpc.aio.AioRpcError as error:
                return error.code().name
        return "OK"

    return asyncio.run(call())


def test_the_router_grpc_and_redis_all_work_over_tls(fleet, wait_sharing, monkeypatch):
    wait_sharing(fleet, key=KEY)
    assert call_store(fleet, "Describe", b"") == "OK"
    monkeypatch.delenv(tls.CA)
    assert call_store(fleet, "Describe", b"") == "UNAVAILABLE"


@pytest.mark.parametrize(
    "method",
    ["Connect", "Lease", "Release", "Configure", "RemoveAdapter", "Verify", "Watch", "PutAdapter"],
)
def test_grpc_needs_the_cluster_secret(fleet, method):
    assert call_store(fleet, method, Empty().SerializeToString(), KEY) == "UNAUTHENTICATED"


@pytest.mark.parametrize(
    "route", ["/v1/completions", "/v1/chat/completions", "/v1/load_lora_adapter"]
)
def test_nobody_can_go_round_the_router(fleet, route):
    request = urllib.request.Request(
        fleet.replicas()["a"]["url"] + route, b"{}", fleet.headers(KEY)
    )
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(request)


def test_malformed_grpc_is_refused(fleet, wait_sharing):
    bad = [
        ("Lease", LeaseRequest(keys=b"short", seconds=1)),
        ("Lease", LeaseRequest(keys=bytes(32), seconds=float("nan"))),
        ("Lease", LeaseRequest(keys=bytes(32), seconds=1e9)),
        ("PutAdapter", AdapterPart(version="v", file="../escape", content=b"x")),
    ]
    assert {call_store(fleet, m, request.SerializeToString()) for m, request in bad} == {
        "INVALID_ARGUMENT"
    }
    assert call_store(fleet, "Lease", b"\xff" * 9) != "OK"
    wait_sharing(fleet, key=KEY)


def test_a_tenant_sees_nothing_of_others_and_no_route_of_the_engines(fleet):
    own = fleet.complete("hi", key=KEY, priority=-9, kv_transfer_params={"do_remote_prefill": True})
    for path in (f"/admin/requests/{own.record['id']}", "/admin/replicas", "/admin/adapters"):
        assert fleet.call(path, None, {"Authorization": f"Bearer {KEY}"}).status == 401
    for path in ("/reset_prefix_cache", "/sleep", "/invocations", "/v1/completions/../../sleep"):
        assert fleet.call(path, {"model": "tiny"}, fleet.headers(KEY)).status == 404


@pytest.mark.parametrize(
    ("extra", "status", "cause"),
    [
        (b"[" * limits.MAX_DEPTH + b"]" * limits.MAX_DEPTH, 400, "nested deeper"),
        (b"[" + b"[]," * limits.MAX_BRACKETS + b"0]", 413, "brackets"),
        (b'"' + b"x" * MAX_BODY_BYTES + b'"', 413, "32 MiB"),
    ],
    ids=["depth", "brackets", "compressed"],
)
def test_a_body_past_a_limit_gets_a_4xx(fleet, extra, status, cause):
    body = gzip.compress(b'{"model": "tiny", "prompt": "hi", "extra": ' + extra + b"}", 1)
    reply = fleet.call("/v1/completions", body, fleet.headers(KEY) | {"Content-Encoding": "gzip"})
    assert (reply.status, cause in reply.body["error"]["message"]) == (status, True)


def test_media_embeddings_do_not_reach_an_engine(fleet):
    content = [{"type": "image_embeds", "image_embeds": "AAAA"}]
    body = {"model": "tiny", "messages": [{"role": "user", "content": content}]}
    reply = fleet.call("/v1/chat/completions", body, fleet.headers(KEY))
    assert (reply.status, "not as embeddings" in reply.body["error"]["message"]) == (400, True)


def test_a_body_just_within_the_depth_limit_is_served(fleet):
    nested = json.loads("[" * (limits.MAX_DEPTH - 1) + "]" * (limits.MAX_DEPTH - 1))
    assert len(fleet.complete("hi", key=KEY, extra=nested).tokens) == 8


WRONG = [None, True, -1, 1e308, 2**40, 2**70, "", "\0", [], [[]], [None], [-1, 2**40], {}, [{}]]
WRONG += [{"a": [1]}, {"-1": 1}, {"9999": 1}]
SAMPLING = "stop stop_token_ids allowed_token_ids bad_words seed n top_k top_p min_p temperature"
SAMPLING += " logprobs top_logprobs prompt_logprobs logit_bias min_tokens truncate_prompt_tokens"
SAMPLING += " cache_salt stream_options chat_template_kwargs add_special_tokens model"
TEXT = [{"type": "text", "text": "hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SOUND = {
    "/v1/completions": {"prompt": [[5, 6]], "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 1},
    "/v1/messages": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 1},
    "/v1/responses": {"input": [{"role": "user", "content": "hi"}], "max_output_tokens": 1},
    "/tokenize": {"prompt": "hi"},
}
EXTRAS = [
    {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
    {"structured_outputs": {"choice": ["a"]}},
    {"messages": [{"role": "assistant", "tool_calls": [CALL]}]},
]


def spoilt(value):
    """Copies of it in which one part, at any depth, is wrong."""
    for place in value if isinstance(value, dict) else range(len(value)):
        inner = spoilt(value[place]) if isinstance(value[place], dict | list) else ()
        for wrong in (*WRONG, *inner):
            (changed := value.copy())[place] = wrong
            yield changed


@pytest.mark.parametrize("route", SOUND)
def test_no_wrong_value_at_any_depth_gives_a_5xx_or_harms_an_engine(fleet, route):
    sound = {"model": "tiny"} | SOUND[route]
    # With no limit, an answer would run to the end of the context.
    bodies = [body for body in spoilt(sound) if None not in body.values()]
    if "completions" in route:
        bodies += [sound | {field: value} for field in SAMPLING.split() for value in WRONG]
    if "chat" in route:
        bodies += [sound | {"tool_choice": "none"} | bad for part in EXTRAS for bad in spoilt(part)]
    headers = fleet.headers(KEY) | {"x-kvmesh-replica": "a"}
    assert [body for body in bodies if fleet.call(route, body, headers).status >= 500] == []
    assert len(fleet.complete("hi", "a", KEY).tokens) == 8
