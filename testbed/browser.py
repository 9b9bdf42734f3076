"""Pages in a real, headless Chromium."""

import contextlib
import importlib.util
import shutil
from typing import Any, NamedTuple

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_browser = pytest.mark.skipif(
    not (CHROMIUM and importlib.util.find_spec("playwright")),
    reason="needs playwright, and chromium on PATH",
)
# Without these, Chromium calls its maker's servers at every start.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


class Visit(NamedTuple):
    page: Any
    requests: list
    """Every URL that the page has asked for."""
    errors: list
    """Uncaught exceptions, dialogs and the console's errors."""


@contextlib.contextmanager
def open_page(url, width=1280, height=900, **options):
    """`options` are those of playwright's `new_page`. It cannot run inside an event loop."""
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser,
    ):
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        requests, errors = [], []

        def on_dialog(dialog):
            errors.append(f"a dialog: {dialog.message}")
            dialog.dismiss()

        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("dialog", on_dialog)
        page.goto(url)
        yield Visit(page, requests, errors)
