import pytest

from testbed.fleets import Fleet

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_peer_hit_moves_from_gpu_to_gpu(tiny_model, reference, new_prompt, dtype):
    flags = ["--engine", "transformers", "--dtype", dtype, "--device-cache", "256MiB"]
    with Fleet().start_router() as fleet:
        for name in "ab":
            fleet.start_worker(
                name, tiny_model, *flags, "--host-cache", "256MiB", "--gpu-share", 0.2
            )
        fleet.wait_ready("ab")
        prompt = new_prompt(8002)
        _, local, peer = (fleet.complete(prompt, replica) for replica in "aab")
        fleet.wait_idle()
        reader = fleet.replicas()["b"]
    assert (reader["device"], peer.record["peer_tokens"]) == ("cuda:0", 8000)
    assert reader["tiers"]["device"]["cached"] >= 500
    assert (peer.tokens, peer.logprobs) == (local.tokens, local.logprobs)
    if dtype == "float32":
        assert peer.tokens == reference.generate(prompt, 8)[0]
