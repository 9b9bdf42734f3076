"""Judging a running fleet by what its replicas have measured, as /admin/replicas gives it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from kvmesh.doctor.findings import SLOW_TRANSPORT_ADVICE, Finding, error, ok, warning

Replica = dict[str, Any]
_MOST_NAMES = 4


def examine(fleet: dict[str, Any]) -> list[Finding]:
    ready = [replica for replica in fleet["replicas"] if replica["ready"]]
    findings = [*_control(fleet), *_readiness(fleet["replicas"], ready)]
    for check in (_devices, _switches, _identities, _links, _worth, _memory):
        findings += check(ready) if ready else ()
    return findings


def _control(fleet: dict[str, Any]) -> Iterator[Finding]:
    if fleet["redis"]:
        yield ok("redis", "It answers the router.")
    else:
        yield error(
            "redis",
            "It does not answer the router, so replicas cannot find each other's blocks.",
            "Start it again. `kvmesh doctor --machine --redis URL` examines it.",
        )
    if not fleet["confirmed"]:
        yield warning(
            "router",
            "The controller does not answer, so this router refuses adapters.",
            "Start the fleet's first router again, with its state directory.",
        )
    if tenants := fleet["sharing"]["off_for_tenants"]:
        found = f"It is off for {_some(tenants)}."
        yield warning("sharing", found, "Run `kvmesh sharing on --tenant T`, unless that is meant.")


def _readiness(replicas: list[Replica], ready: list[Replica]) -> Iterator[Finding]:
    advice = "See their logs. Each needs this router's Redis, --fleet and KVMESH_CLUSTER_SECRET."
    if not ready:
        yield error("replicas", "None is ready.", advice)
    elif down := [replica for replica in replicas if not replica["ready"]]:
        yield warning("replicas", f"Not ready: {_names(down)}.", advice)
    elif len(ready) == 1:
        advice = "Run `kvmesh scale 2`, or start another worker."
        yield warning("replicas", "One is ready, and has no peer to share with.", advice)
    else:
        yield ok("replicas", f"{len(ready)} are ready.")


def _devices(ready: list[Replica]) -> Iterator[Finding]:
    on_cpu = [replica for replica in ready if replica["device"].startswith("cpu")]
    if 0 < len(on_cpu) < len(ready):
        advice = "Run `kvmesh doctor --machine` there."
        yield warning("gpu", f"Only some have one. On a CPU: {_names(on_cpu)}.", advice)
    else:
        yield ok("gpu", "The replicas run on CPUs." if on_cpu else "Every replica has one.")


def _switches(ready: list[Replica]) -> Iterator[Finding]:
    stopped: dict[tuple[str, str, str], list[Replica]] = {}
    for replica in ready:
        if cause := _why_not_sharing(replica):
            stopped.setdefault(cause, []).append(replica)
    sharing = len(ready) - sum(map(len, stopped.values()))
    level = warning if sharing > 1 else error
    for (check, reason, advice), replicas in stopped.items():
        yield level(check, f"{_names(replicas)} cannot share: {reason}.", advice)
    if models := {replica["model"] for replica in ready if not _why_not_sharing(replica)}:
        yield ok("model", f"{_some(models)} can share.")


def _why_not_sharing(replica: Replica) -> tuple[str, str, str] | None:
    if reason := replica.get("refusal"):
        return "model", reason, "Choose a model and vLLM arguments that docs/vllm.md says share."
    if replica["cache"] != "shared":
        return "sharing", f"the cache is {replica['cache']}", "Start it with --cache shared."
    if not (reason := replica["not_sharing"]):
        return None
    if reason.startswith("switched off"):
        return "sharing", reason, "Run `kvmesh sharing on`."
    return "sharing", reason, "Its KV differs from its peers': check its host, and restart it."


def _identities(ready: list[Replica]) -> Iterator[Finding]:
    sharing = [replica for replica in ready if replica["cache"] == "shared"]
    kinds = Counter(repr(replica["identity"]) for replica in sharing)
    level = warning if max(kinds.values(), default=0) > 1 else error
    for model in sorted({replica["model"] for replica in sharing}):
        first, *others = (replica for replica in sharing if replica["model"] == model)
        own = first["identity"]
        if unlike := [replica for replica in others if replica["identity"] != own]:
            fields = {f for replica in unlike for f in own if replica["identity"][f] != own[f]}
            yield level(
                "identity",
                f"{first['id']} cannot share with {_names(unlike)}: they differ in "
                f"{', '.join(sorted(fields))}.",
                "Start them with the same weights, settings and versions, or let a rollout end.",
            )


def _links(ready: list[Replica]) -> Iterator[Finding]:
    names = {replica["id"] for replica in ready}
    links = [(r["id"], link) for r in ready for link in r.get("links", ())]
    links = [(reader, link) for reader, link in links if link["replica"] in names]
    working = [(reader, link) for reader, link in links if not link["error"]]
    if broken := [(reader, link) for reader, link in links if link["error"]]:
        pairs = _some(f"{reader} from {link['replica']}" for reader, link in broken)
        yield (warning if working else error)(
            "links",
            f"{len(broken)} of {len(links)} cannot read ({pairs}): {broken[0][1]['error'][:300]}",
            "Let the workers reach each other on every TCP port, give them one "
            "KVMESH_CLUSTER_SECRET, and name their network's device in UCX_NET_DEVICES.",
        )
    for transport in sorted({link["transport"] for _, link in working}):
        used = [(reader, link) for reader, link in working if link["transport"] == transport]
        # A fit that puts a read's whole time down to latency gives no speed.
        speeds = sorted(
            (link["bytes_per_second"] / 1e9, reader, link["replica"])
            for reader, link in used
            if link["bytes_per_second"]
        )
        found = f"{len(used)} by {transport}, measured at "
        found += f"{1e3 * max(link['overhead'] for _, link in used):.1f} ms or less a read"
        if speeds:
            slowest, reader, owner = speeds[0]
            found += f" and {slowest:.2f} GB/s or more."
            found += f" The slowest is {reader} reading from {owner}"
        yield ok("links", f"{found}.")
    if slow := [replica for replica in ready if replica["slow_transport"]]:
        found = f"Slow for {_names(slow)}. For {slow[0]['id']}, {slow[0]['slow_transport']}."
        yield warning("transport", found, SLOW_TRANSPORT_ADVICE)


def _worth(ready: list[Replica]) -> Iterator[Finding]:
    """Attention only adds to the cost of computing, so a long prefix gains more than this."""
    gains = {
        replica["id"]: costs["a"] / (costs["fetch"] + costs["load"])
        for replica in ready
        if (costs := replica["costs"])["fetch"] and costs["a"]
    }
    if slow := [name for name, gain in gains.items() if gain < 1]:
        yield warning(
            "speed",
            f"For {_some(slow)}, fetching a token is slower than computing it, so only long "
            "prefixes are fetched.",
            "Use a faster network, or put the replicas on one machine.",
        )
    elif gains:
        least = min(gains.values())
        yield ok("speed", f"Fetching a token is at least {least:.1f}x as fast as computing it.")


def _memory(ready: list[Replica]) -> Iterator[Finding]:
    tokens = {
        replica["id"]: replica["tiers"]["host"]["capacity"] * replica["identity"]["block_size"]
        for replica in ready
        if "host" in replica["tiers"]
    }
    longest = {replica["id"]: replica.get("max_model_len", 0) for replica in ready}
    if small := [name for name, held in tokens.items() if held < longest[name]]:
        yield warning(
            "memory",
            f"The host tier of {_some(small)} holds {tokens[small[0]]:,} tokens, and one request "
            f"may have {longest[small[0]]:,}.",
            "Raise --host-cache, and the container's memory limit with it.",
        )
    elif tokens:
        yield ok("memory", f"Each host tier holds at least {min(tokens.values()):,} tokens.")
    if stuck := [replica for replica in ready if replica["set_aside"]]:
        found = f"Slots of {_names(stuck)} are set aside for reads that have not ended."
        yield warning("memory", found, "Resume or restart the peer that is frozen or cut off.")


def _names(replicas: Iterable[Replica]) -> str:
    return _some(replica["id"] for replica in replicas)


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    more = f" and {len(listed) - _MOST_NAMES} more" if len(listed) > _MOST_NAMES else ""
    return ", ".join(listed[:_MOST_NAMES]) + more
