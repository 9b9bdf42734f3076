from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Card(_message.Message):
    __slots__ = ("replica", "incarnation", "address", "identity", "tiers")
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    replica: str
    incarnation: str
    address: str
    identity: bytes
    tiers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, replica: _Optional[str] = ..., incarnation: _Optional[str] = ..., address: _Optional[str] = ..., identity: _Optional[bytes] = ..., tiers: _Optional[_Iterable[str]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("space", "slots")
    SPACE_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    space: str
    slots: bytes
    def __init__(self, space: _Optional[str] = ..., slots: _Optional[bytes] = ...) -> None: ...

class LeaseRequest(_message.Message):
    __slots__ = ("keys", "seconds", "disk_seconds", "skip")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    DISK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    seconds: float
    disk_seconds: float
    skip: int
    def __init__(self, keys: _Optional[bytes] = ..., seconds: _Optional[float] = ..., disk_seconds: _Optional[float] = ..., skip: _Optional[int] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("lease", "spans", "checksums", "waited", "disk_seconds_per_block")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    WAITED_FIELD_NUMBER: _ClassVar[int]
    DISK_SECONDS_PER_BLOCK_FIELD_NUMBER: _ClassVar[int]
    lease: int
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    checksums: bytes
    waited: float
    disk_seconds_per_block: float
    def __init__(self, lease: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., checksums: _Optional[bytes] = ..., waited: _Optional[float] = ..., disk_seconds_per_block: _Optional[float] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("lease", "corrupt")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    CORRUPT_FIELD_NUMBER: _ClassVar[int]
    lease: int
    corrupt: bytes
    def __init__(self, lease: _Optional[int] = ..., corrupt: _Optional[bytes] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("tier", "address", "slots", "gpu")
    TIER_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    tier: str
    address: int
    slots: int
    gpu: int
    def __init__(self, tier: _Optional[str] = ..., address: _Optional[int] = ..., slots: _Optional[int] = ..., gpu: _Optional[int] = ...) -> None: ...

class ArenaInfo(_message.Message):
    __slots__ = ("agent", "block_bytes", "regions", "machine")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    agent: bytes
    block_bytes: int
    regions: _containers.RepeatedCompositeFieldContainer[Region]
    machine: str
    def __init__(self, agent: _Optional[bytes] = ..., block_bytes: _Optional[int] = ..., regions: _Optional[_Iterable[_Union[Region, _Mapping]]] = ..., machine: _Optional[str] = ...) -> None: ...

class Arenas(_message.Message):
    __slots__ = ("ranks", "probe")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedCompositeFieldContainer[ArenaInfo]
    probe: bytes
    def __init__(self, ranks: _Optional[_Iterable[_Union[ArenaInfo, _Mapping]]] = ..., probe: _Optional[bytes] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("copy", "read", "attach", "detach", "erase", "sketch", "write")
    class Copy(_message.Message):
        __slots__ = ("source", "target")
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        TARGET_FIELD_NUMBER: _ClassVar[int]
        source: Span
        target: Span
        def __init__(self, source: _Optional[_Union[Span, _Mapping]] = ..., target: _Optional[_Union[Span, _Mapping]] = ...) -> None: ...
    class Read(_message.Message):
        __slots__ = ("peer", "folder", "source", "target", "seconds", "trace")
        PEER_FIELD_NUMBER: _ClassVar[int]
        FOLDER_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        TARGET_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        TRACE_FIELD_NUMBER: _ClassVar[int]
        peer: str
        folder: str
        source: Span
        target: Span
        seconds: float
        trace: bool
        def __init__(self, peer: _Optional[str] = ..., folder: _Optional[str] = ..., source: _Optional[_Union[Span, _Mapping]] = ..., target: _Optional[_Union[Span, _Mapping]] = ..., seconds: _Optional[float] = ..., trace: bool = ...) -> None: ...
    class Write(_message.Message):
        __slots__ = ("folder", "source", "target")
        FOLDER_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        TARGET_FIELD_NUMBER: _ClassVar[int]
        folder: str
        source: Span
        target: Span
        def __init__(self, folder: _Optional[str] = ..., source: _Optional[_Union[Span, _Mapping]] = ..., target: _Optional[_Union[Span, _Mapping]] = ...) -> None: ...
    class Attach(_message.Message):
        __slots__ = ("peer", "arenas")
        PEER_FIELD_NUMBER: _ClassVar[int]
        ARENAS_FIELD_NUMBER: _ClassVar[int]
        peer: str
        arenas: Arenas
        def __init__(self, peer: _Optional[str] = ..., arenas: _Optional[_Union[Arenas, _Mapping]] = ...) -> None: ...
    COPY_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    DETACH_FIELD_NUMBER: _ClassVar[int]
    ERASE_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    copy: Job.Copy
    read: Job.Read
    attach: Job.Attach
    detach: str
    erase: Span
    sketch: Span
    write: Job.Write
    def __init__(self, copy: _Optional[_Union[Job.Copy, _Mapping]] = ..., read: _Optional[_Union[Job.Read, _Mapping]] = ..., attach: _Optional[_Union[Job.Attach, _Mapping]] = ..., detach: _Optional[str] = ..., erase: _Optional[_Union[Span, _Mapping]] = ..., sketch: _Optional[_Union[Span, _Mapping]] = ..., write: _Optional[_Union[Job.Write, _Mapping]] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("checksums", "error", "sketch", "by_tcp")
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    BY_TCP_FIELD_NUMBER: _ClassVar[int]
    checksums: bytes
    error: str
    sketch: bytes
    by_tcp: bool
    def __init__(self, checksums: _Optional[bytes] = ..., error: _Optional[str] = ..., sketch: _Optional[bytes] = ..., by_tcp: bool = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("model", "url", "pid", "identity", "max_model_len", "vocabulary", "cache", "device", "engine_blocks", "shortest_first", "step_tokens", "refusal")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SHORTEST_FIRST_FIELD_NUMBER: _ClassVar[int]
    STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    model: str
    url: str
    pid: int
    identity: bytes
    max_model_len: int
    vocabulary: Vocabulary
    cache: str
    device: str
    engine_blocks: int
    shortest_first: bool
    step_tokens: int
    refusal: str
    def __init__(self, model: _Optional[str] = ..., url: _Optional[str] = ..., pid: _Optional[int] = ..., identity: _Optional[bytes] = ..., max_model_len: _Optional[int] = ..., vocabulary: _Optional[_Union[Vocabulary, _Mapping]] = ..., cache: _Optional[str] = ..., device: _Optional[str] = ..., engine_blocks: _Optional[int] = ..., shortest_first: bool = ..., step_tokens: _Optional[int] = ..., refusal: _Optional[str] = ...) -> None: ...

class Vocabulary(_message.Message):
    __slots__ = ("tokenizer_json", "chat_template", "special_tokens")
    class SpecialTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokenizer_json: str
    chat_template: str
    special_tokens: _containers.ScalarMap[str, str]
    def __init__(self, tokenizer_json: _Optional[str] = ..., chat_template: _Optional[str] = ..., special_tokens: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("tiers", "costs", "queue", "decoding", "counters", "reports", "peers", "set_aside", "kv_tokens", "running_tokens", "resident_adapters", "adapters", "policy", "not_sharing", "mismatches", "transports", "slow_transport", "disk_read", "endings", "block_bytes", "links")
    class Tier(_message.Message):
        __slots__ = ("name", "free", "cached", "pinned", "evicted")
        NAME_FIELD_NUMBER: _ClassVar[int]
        FREE_FIELD_NUMBER: _ClassVar[int]
        CACHED_FIELD_NUMBER: _ClassVar[int]
        PINNED_FIELD_NUMBER: _ClassVar[int]
        EVICTED_FIELD_NUMBER: _ClassVar[int]
        name: str
        free: int
        cached: int
        pinned: int
        evicted: int
        def __init__(self, name: _Optional[str] = ..., free: _Optional[int] = ..., cached: _Optional[int] = ..., pinned: _Optional[int] = ..., evicted: _Optional[int] = ...) -> None: ...
    class Link(_message.Message):
        __slots__ = ("replica", "transport", "bytes_per_second", "overhead", "error")
        REPLICA_FIELD_NUMBER: _ClassVar[int]
        TRANSPORT_FIELD_NUMBER: _ClassVar[int]
        BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        OVERHEAD_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        replica: str
        transport: str
        bytes_per_second: float
        overhead: float
        error: str
        def __init__(self, replica: _Optional[str] = ..., transport: _Optional[str] = ..., bytes_per_second: _Optional[float] = ..., overhead: _Optional[float] = ..., error: _Optional[str] = ...) -> None: ...
    class QueueEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class TransportsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TIERS_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    SET_ASIDE_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    NOT_SHARING_FIELD_NUMBER: _ClassVar[int]
    MISMATCHES_FIELD_NUMBER: _ClassVar[int]
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    SLOW_TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    DISK_READ_FIELD_NUMBER: _ClassVar[int]
    ENDINGS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    tiers: _containers.RepeatedCompositeFieldContainer[Status.Tier]
    costs: Costs
    queue: _containers.ScalarMap[str, float]
    decoding: int
    counters: _containers.ScalarMap[str, int]
    reports: _containers.RepeatedCompositeFieldContainer[Report]
    peers: int
    set_aside: int
    kv_tokens: int
    running_tokens: int
    resident_adapters: _containers.RepeatedScalarFieldContainer[str]
    adapters: _containers.RepeatedScalarFieldContainer[str]
    policy: str
    not_sharing: str
    mismatches: _containers.RepeatedCompositeFieldContainer[Mismatch]
    transports: _containers.ScalarMap[str, int]
    slow_transport: str
    disk_read: float
    endings: _containers.RepeatedCompositeFieldContainer[Ending]
    block_bytes: int
    links: _containers.RepeatedCompositeFieldContainer[Status.Link]
    def __init__(self, tiers: _Optional[_Iterable[_Union[Status.Tier, _Mapping]]] = ..., costs: _Optional[_Union[Costs, _Mapping]] = ..., queue: _Optional[_Mapping[str, float]] = ..., decoding: _Optional[int] = ..., counters: _Optional[_Mapping[str, int]] = ..., reports: _Optional[_Iterable[_Union[Report, _Mapping]]] = ..., peers: _Optional[int] = ..., set_aside: _Optional[int] = ..., kv_tokens: _Optional[int] = ..., running_tokens: _Optional[int] = ..., resident_adapters: _Optional[_Iterable[str]] = ..., adapters: _Optional[_Iterable[str]] = ..., policy: _Optional[str] = ..., not_sharing: _Optional[str] = ..., mismatches: _Optional[_Iterable[_Union[Mismatch, _Mapping]]] = ..., transports: _Optional[_Mapping[str, int]] = ..., slow_transport: _Optional[str] = ..., disk_read: _Optional[float] = ..., endings: _Optional[_Iterable[_Union[Ending, _Mapping]]] = ..., block_bytes: _Optional[int] = ..., links: _Optional[_Iterable[_Union[Status.Link, _Mapping]]] = ...) -> None: ...

class Costs(_message.Message):
    __slots__ = ("a", "b", "overhead", "load", "fetch", "fetch_overhead")
    A_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    OVERHEAD_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    FETCH_OVERHEAD_FIELD_NUMBER: _ClassVar[int]
    a: float
    b: float
    overhead: float
    load: float
    fetch: float
    fetch_overhead: float
    def __init__(self, a: _Optional[float] = ..., b: _Optional[float] = ..., overhead: _Optional[float] = ..., load: _Optional[float] = ..., fetch: _Optional[float] = ..., fetch_overhead: _Optional[float] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("request", "prompt_tokens", "local_tokens", "peer_tokens", "source", "queue_ms", "transfer_ms", "prefill_ms", "local_tiers", "peer_tiers", "recomputed_tokens", "declined_tokens", "bypass", "repeat")
    class LocalTiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class PeerTiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PEER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_MS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_MS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_MS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_TIERS_FIELD_NUMBER: _ClassVar[int]
    PEER_TIERS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECLINED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BYPASS_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    request: str
    prompt_tokens: int
    local_tokens: int
    peer_tokens: int
    source: str
    queue_ms: float
    transfer_ms: float
    prefill_ms: float
    local_tiers: _containers.ScalarMap[str, int]
    peer_tiers: _containers.ScalarMap[str, int]
    recomputed_tokens: int
    declined_tokens: int
    bypass: str
    repeat: bool
    def __init__(self, request: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., local_tokens: _Optional[int] = ..., peer_tokens: _Optional[int] = ..., source: _Optional[str] = ..., queue_ms: _Optional[float] = ..., transfer_ms: _Optional[float] = ..., prefill_ms: _Optional[float] = ..., local_tiers: _Optional[_Mapping[str, int]] = ..., peer_tiers: _Optional[_Mapping[str, int]] = ..., recomputed_tokens: _Optional[int] = ..., declined_tokens: _Optional[int] = ..., bypass: _Optional[str] = ..., repeat: bool = ...) -> None: ...

class Ending(_message.Message):
    __slots__ = ("request", "generated_tokens", "total_ms")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_MS_FIELD_NUMBER: _ClassVar[int]
    request: str
    generated_tokens: int
    total_ms: float
    def __init__(self, request: _Optional[str] = ..., generated_tokens: _Optional[int] = ..., total_ms: _Optional[float] = ...) -> None: ...

class Chain(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    def __init__(self, keys: _Optional[bytes] = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("tiers", "seen")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TIERS_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    tiers: _containers.ScalarMap[str, int]
    seen: int
    def __init__(self, tiers: _Optional[_Mapping[str, int]] = ..., seen: _Optional[int] = ...) -> None: ...

class Policy(_message.Message):
    __slots__ = ("lineage", "version", "fleet_epoch", "tenant_epochs", "quotas", "unshared_owners", "not_sharing", "retired_adapters")
    class TenantEpochsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class QuotasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FLEET_EPOCH_FIELD_NUMBER: _ClassVar[int]
    TENANT_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    QUOTAS_FIELD_NUMBER: _ClassVar[int]
    UNSHARED_OWNERS_FIELD_NUMBER: _ClassVar[int]
    NOT_SHARING_FIELD_NUMBER: _ClassVar[int]
    RETIRED_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    lineage: str
    version: int
    fleet_epoch: int
    tenant_epochs: _containers.ScalarMap[str, int]
    quotas: _containers.ScalarMap[str, int]
    unshared_owners: _containers.RepeatedScalarFieldContainer[str]
    not_sharing: str
    retired_adapters: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, lineage: _Optional[str] = ..., version: _Optional[int] = ..., fleet_epoch: _Optional[int] = ..., tenant_epochs: _Optional[_Mapping[str, int]] = ..., quotas: _Optional[_Mapping[str, int]] = ..., unshared_owners: _Optional[_Iterable[str]] = ..., not_sharing: _Optional[str] = ..., retired_adapters: _Optional[_Iterable[str]] = ...) -> None: ...

class AdapterPart(_message.Message):
    __slots__ = ("version", "file", "content")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    version: str
    file: str
    content: bytes
    def __init__(self, version: _Optional[str] = ..., file: _Optional[str] = ..., content: _Optional[bytes] = ...) -> None: ...

class AdapterVersion(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: str
    def __init__(self, version: _Optional[str] = ...) -> None: ...

class Mismatch(_message.Message):
    __slots__ = ("source", "key_prefix", "identity", "excess", "fleet_epoch")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    KEY_PREFIX_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    EXCESS_FIELD_NUMBER: _ClassVar[int]
    FLEET_EPOCH_FIELD_NUMBER: _ClassVar[int]
    source: str
    key_prefix: str
    identity: str
    excess: float
    fleet_epoch: int
    def __init__(self, source: _Optional[str] = ..., key_prefix: _Optional[str] = ..., identity: _Optional[str] = ..., excess: _Optional[float] = ..., fleet_epoch: _Optional[int] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("checks", "mismatches")
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    MISMATCHES_FIELD_NUMBER: _ClassVar[int]
    checks: int
    mismatches: _containers.RepeatedCompositeFieldContainer[Mismatch]
    def __init__(self, checks: _Optional[int] = ..., mismatches: _Optional[_Iterable[_Union[Mismatch, _Mapping]]] = ...) -> None: ...
