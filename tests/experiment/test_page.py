from testbed.browser import needs_browser, open_page
from testbed.workloads import conversations

MARKUP = "<img src=x onerror=alert(1)>"
OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"


@needs_browser
def test_the_report_stands_alone_shows_its_figures_and_shows_names_as_text(simulated, tmp_path):
    lines = conversations(60, 30, tenants=2, adapters=2, think_seconds=4)
    lines = [line | {key: line[key] + MARKUP for key in ("tenant", "adapter")} for line in lines]
    figures = simulated(lines, name=MARKUP)
    url = (tmp_path / "report.html").as_uri()
    with open_page(url) as visit:
        page, warm = visit.page, figures["arms"]["warm"]
        assert "Simulated" in page.inner_text("h1")
        assert figures["diagnosis"]["headline"] in page.inner_text("#diagnosis")
        rates = [f"{warm[rate]:.1%}" for rate in ("request_hit_rate", "token_reuse", "work_saved")]
        assert page.inner_text("#arms tr.warm").split()[-3:] == rates
        assert page.locator("#distribution .curve").count() == 4
        for section in ("#by-length", "#by-outcome"):
            assert page.locator(f"{section} svg").count() >= 2
        off_bar, _, warm_bar, _ = page.locator("#time .stack .prefill").all()
        assert 0 < warm_bar.bounding_box()["width"] < off_bar.bounding_box()["width"]
        assert MARKUP in page.inner_text("header")
        assert f"tenant-0{MARKUP}" in page.inner_text("#no-benefit")
        assert page.locator("img, script").count() == 0
        assert page.evaluate(OVERFLOW) == 0
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate(OVERFLOW) == 0
        assert (visit.requests, visit.errors) == ([url], [])
