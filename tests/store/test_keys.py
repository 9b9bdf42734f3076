import os
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore.identity import Identity, Scope, owner_of
from kvstore.keys import BlockChain
from testbed.stores import IDENTITY

TOKENS = list(range(1000))
OTHER_VALUES = {
    "model": "other",
    "weights": "other",
    "topology": "tp2-pp1-cp1",
    "dtype": "bfloat16",
    "quantization": "fp8",
    "kv_dtype": "fp8",
    "block_size": 32,
    "engine": "vllm",
    "engine_version": "2",
    "attention_backend": "flash",
    "page_layout": "byte,layer",
    "adapter": "digest",
    "salt": "tenant",
    "key_format": 0,
}


def keys(tokens=TOKENS, extras=(), **changes):
    return BlockChain(msgspec.structs.replace(IDENTITY, **changes), tokens, extras).keys


def test_every_identity_field_has_a_case():
    assert set(OTHER_VALUES) == set(Identity.__struct_fields__)


@pytest.mark.parametrize("field", OTHER_VALUES)
def test_changing_one_identity_field_changes_every_key(field):
    assert keys() == keys()
    assert not set(keys()) & set(keys(**{field: OTHER_VALUES[field]}))


def test_fields_cannot_run_into_each_other():
    assert keys(adapter="acme") != keys(salt="acme")
    assert keys(adapter="ab", salt="c") != keys(adapter="a", salt="bc")


def test_only_full_blocks_are_reused_and_never_the_last_token():
    assert len(BlockChain(IDENTITY, TOKENS).reusable()) * 16 == 992
    assert len(BlockChain(IDENTITY, TOKENS[:992]).reusable()) * 16 == 976
    assert BlockChain(IDENTITY, []).reusable() == []


def test_a_changed_token_changes_its_block_and_all_later_ones():
    changed = [*TOKENS[:40], 7, *TOKENS[41:]]
    assert keys(changed)[:2] == keys()[:2]
    assert not set(keys(changed)[2:]) & set(keys())
    assert BlockChain(IDENTITY, changed).shared_blocks(BlockChain(IDENTITY, TOKENS)) == 2


def test_extras_count_by_full_content_and_position():
    image = keys(extras=[(40, b"\x00" * 32)])
    assert image[:2] == keys()[:2]
    for other in ([], [(41, b"\x00" * 32)], [(40, b"\x80" + b"\x00" * 31)]):
        assert not set(image[2:]) & set(keys(extras=other))


@given(st.lists(st.integers(0, 200)), st.lists(st.tuples(st.integers(0, 199), st.binary())))
def test_a_chain_grown_in_pieces_has_the_same_keys(cuts, extras):
    edges = [0, *sorted(cuts), 200]
    chain = BlockChain(IDENTITY, [], extras)
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        chain.extend(TOKENS[start:end])
    assert chain.keys == keys(TOKENS[:200], extras)


def test_keys_are_equal_across_hash_seeds():
    script = (
        "import sys, msgspec; from kvstore.identity import *; from kvstore.keys import *;"
        "identity = msgspec.json.decode(sys.argv[1], type=Identity);"
        "print(BlockChain(identity, list(range(1000))).keys[-1].hex())"
    )
    for seed in "1", "2":
        command = [sys.executable, "-c", script, msgspec.json.encode(IDENTITY)]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed})
        assert printed.decode().strip() == keys()[-1].hex()


@given(st.text(), st.none() | st.text(), st.integers(0, 2**64), st.integers(0, 2**64))
def test_a_salt_is_short_and_gives_its_scope_back(tenant, client_salt, fleet_epoch, tenant_epoch):
    scope = Scope(owner_of("tenant", tenant), fleet_epoch, tenant_epoch)
    assert len(scope.salt(client_salt)) <= 128
    assert Scope.of_salt(scope.salt(client_salt)) == scope


def test_a_client_salt_cannot_leave_its_tenant():
    mine, theirs = Scope(owner_of("tenant", "acme")), Scope(owner_of("group", "acme"))
    assert Scope.of_salt(mine.salt(theirs.salt())) == mine
    assert len({mine.salt(), mine.salt(""), mine.salt("a"), theirs.salt("a")}) == 4
