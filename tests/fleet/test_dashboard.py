"""/dashboard in a real browser."""

import urllib.error
import urllib.request

import pytest

from testbed.browser import needs_browser, open_page
from testbed.fleets import Fleet

pytestmark = needs_browser
TENANT = "<img src=x onerror=alert(1)>"
ADAPTER = '"></td><script>alert(2)</script>' + "w" * 200


@pytest.fixture(autouse=True)
def one_engine_is_enough(pytestconfig):
    if pytestconfig.getoption("engine") == "vllm":
        pytest.skip("the page does not depend on the engine")


def enter_key(page, key):
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")


def test_it_asks_for_the_key_and_shows_the_live_fleet_with_names_as_text(
    tenant_fleet, adapters, new_prompt
):
    fleet, prompt = tenant_fleet, new_prompt()
    added = fleet.admin("/admin/keys", {"tenant": TENANT}).body
    version = fleet.load_adapter(ADAPTER, adapters[0][0])
    fleet.complete(prompt, "a", added["key"], model=ADAPTER)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{fleet.url}/dashboard")
    with open_page(f"{fleet.url}/dashboard") as (page, requests, errors):
        for wrong in ("acme-key", "ключ"):
            enter_key(page, wrong)
            page.get_by_text("That is not the admin key.").wait_for()
        assert TENANT not in page.text_content("main")
        enter_key(page, "admin-key")
        page.get_by_text("2 of 2 replicas ready").wait_for()
        assert f"{ADAPTER}\ttiny\t{version[:12]}" in " ".join(
            "\t".join(row.locator("td").all_text_contents())
            for row in page.locator("#adapters tr").all()
        )
        assert "host" in page.inner_text("#replicas")
        fleet.complete(prompt, "b", added["key"], model=ADAPTER)
        newest = page.locator("#decisions tr").nth(1)
        newest.get_by_text("512", exact=True).wait_for()
        cells = newest.locator("td").all_text_contents()
        assert cells[1:8] == [TENANT, ADAPTER, "b", "pinned by the caller", "514", "0", "512"]
        rates = fleet.admin("/admin/overview").body["rates"].values()
        shown = [float(text[:-1]) for text in page.locator("#rates b").all_text_contents()]
        assert shown == pytest.approx([100 * rate for rate in rates], abs=0.06)
        assert page.locator("main img, main script").count() == 0
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        page.reload()
        page.get_by_text("2 of 2 replicas ready").wait_for()
    assert set(requests) == {f"{fleet.url}/dashboard", f"{fleet.url}/admin/overview"}
    assert [error for error in errors if "401" not in error] == []
    fleet.admin("/v1/unload_lora_adapter", {"lora_name": ADAPTER})
    fleet.admin("/admin/keys/revoke", {"id": added["id"]})


def test_it_needs_no_key_where_none_is_set_and_says_when_the_router_has_gone():
    with Fleet().start_router() as fleet:
        fleet.wait_ready([])
        for path in ("/admin/overview", "/metrics"):
            for foreign in ({"Origin": "https://example.com"}, {"Host": "rebound.example.com"}):
                assert fleet.call(path, None, foreign).status == 403
        with open_page(f"{fleet.url}/dashboard") as (page, _, errors):
            page.get_by_text("No replica has joined.").wait_for()
            assert (page.is_visible("#login"), errors) == (False, [])
            fleet.processes["router"].terminate()
            page.get_by_text("The router does not answer.").wait_for()
