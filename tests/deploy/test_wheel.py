"""`make test-install` goes further, and installs into empty virtual environments."""

import subprocess
import sys
import zipfile

from testbed.compose import ROOT

PACKAGES = ["kvmesh", "kvstore", "router", "worker"]


def test_the_wheel_has_every_file_of_the_packages_and_no_other(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert any(name.endswith("licenses/LICENSE") for name in wheel.namelist())
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*") if path.is_file()]
    assert names == {str(path.relative_to(ROOT)) for path in paths if path.suffix != ".pyc"}
    assert {"kvstore/py.typed", "kvstore/stubs/kvmesh_pb2.pyi"} <= names
