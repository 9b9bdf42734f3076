"""The dashboard's page. It holds no data, and may load nothing but /admin/overview."""

import base64
import functools
import hashlib
from importlib.resources import files

from aiohttp import web


def page(status: int) -> web.Response:
    """With a status of 401 too, a browser shows it, and it asks for the key."""
    html, policy = _page()
    headers = {
        "Content-Security-Policy": policy,
        "Cache-Control": "no-store",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }
    return web.Response(text=html, status=status, content_type="text/html", headers=headers)


@functools.cache
def _page() -> tuple[str, str]:
    folder = files("router.observe")
    html = (folder / "dashboard.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'"
    policy += "; form-action 'none'; frame-ancestors 'none'"
    for tag, suffix in (("style", "css"), ("script", "js")):
        source = (folder / f"dashboard.{suffix}").read_text("utf-8")
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return html, policy
