import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FORBIDDEN = {
    "kvstore": {"worker", "router", "kvmesh", "ray", "testbed"},
    "worker": {"router", "kvmesh", "testbed"},
    "router": {"worker", "kvmesh", "torch", "transformers", "testbed"},
}


@pytest.mark.parametrize("package", FORBIDDEN)
def test_packages_import_only_downwards(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", alias.name) for alias in node.names]
                assert not {name.partition(".")[0] for name in names} & FORBIDDEN[package], path


def test_the_router_and_the_plain_commands_load_neither_torch_nor_ray():
    script = "import sys, kvmesh.commands; print(sorted({'torch', 'ray'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
