import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.fleets import Fleet, under_load, wait_until
from testbed.models import Reference, save_random_model

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("retrained"), seed=1)


def test_an_update_fails_no_request_and_never_mixes_versions(
    tiny_model, retrained, reference, adapters, engine_flags, new_prompt
):
    prompt, long = new_prompt(), new_prompt(20)
    old, new = (model.generate(prompt, 4)[0] for model in (reference, Reference(retrained)))
    seen = set()

    def ask(client):
        seen.add(tuple(fleet.complete(prompt, max_tokens=4).tokens))

    with Fleet().serve(tiny_model, *engine_flags) as fleet, ThreadPoolExecutor(1) as client:
        version = fleet.load_adapter("sql", adapters[0][0])
        running = client.submit(fleet.complete, long, "replica-0", max_tokens=500)
        wait_until(lambda: fleet.replicas()["replica-0"]["decoding"])
        with under_load(ask, clients=1):
            fleet.command("weights", "update", retrained)
        assert tuple(old) in seen <= {tuple(old), tuple(new)}
        fleet.wait_ready(["replica-0", "replica-1"])
        assert [fleet.complete(prompt, f"replica-{n}", max_tokens=4).tokens for n in "01"] == [
            new
        ] * 2
        late = long + running.result().tokens
        assert late[-4:] == reference.generate(late[:-4], 4)[0]
        assert [fleet.complete(late, f"replica-{n}").cached for n in "01"] == [0, 512]
        assert fleet.complete(prompt, model="sql").record["adapter"] == version


def test_a_failed_update_leaves_the_old_weights_serving(
    tiny_model, reference, engine_flags, new_prompt, tmp_path
):
    prompt = new_prompt(20)
    right = reference.generate(prompt, 8)[0]
    torn, unloadable = (shutil.copytree(tiny_model, tmp_path / name) for name in "ab")
    (torn / "model.safetensors").write_bytes(b"half")
    (unloadable / "config.json").write_text('{"model_type": "unheard-of"}')

    def ask(client):
        assert fleet.complete(prompt).tokens == right

    with Fleet().serve(tiny_model, *engine_flags, replicas=1) as fleet, under_load(ask, clients=1):
        assert "is damaged" in fleet.command("weights", "update", torn, status=1)
        shown = fleet.command("weights", "update", unloadable, status=1)
        assert "The old weights are still serving" in shown
        ask(0)


def test_replicas_restarted_on_other_weights_by_hand_share_nothing(
    tiny_model, retrained, engine_flags, new_prompt, tmp_path
):
    folder, prompt = shutil.copytree(tiny_model, tmp_path / "model"), new_prompt()
    with Fleet().start_router() as fleet:
        fleet.start_worker("old", folder, *engine_flags)
        fleet.wait_ready(["old"])
        fleet.complete(prompt, "old")
        (folder / "model.safetensors").unlink()
        shutil.copy(retrained / "model.safetensors", folder)
        fleet.start_worker("new", folder, *engine_flags)
        fleet.wait_ready(["old", "new"])
        answer = fleet.complete(prompt, "new")
        assert (answer.cached, answer.tokens) == (0, Reference(retrained).generate(prompt, 8)[0])
        assert [fleet.complete(prompt, name).cached for name in ("old", "new")] == [512, 512]
        assert "restart these" in fleet.command("weights", "update", retrained, status=1)
