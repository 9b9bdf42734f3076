import re
from pathlib import Path

from kvmesh.cli import parser
from kvmesh.options import OPTIONS

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def test_the_reference_has_every_command_and_setting_and_the_readme_every_page():
    reference = (ROOT / "docs/reference.md").read_text()
    commands = re.findall(r"^    (\w+)", parser().format_help(), re.M)
    wanted = [*(f"`kvmesh {name}" for name in commands), *(f"`{name}`" for name in OPTIONS)]
    assert "serve" in commands
    assert [name for name in wanted if name not in reference] == []
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
