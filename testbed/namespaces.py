"""Running a test in namespaces of its own, where it may make hosts and reach nothing outside."""

import functools
import os
import shutil
import subprocess
import sys

import pytest

_INSIDE = "KVMESH_TEST_IN_NAMESPACE"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]


def isolated(test):
    """The test runs again in another pytest, as root of private network and mount namespaces."""
    if _INSIDE in os.environ:
        return test

    def outside(request):
        if not shutil.which("ip") or subprocess.run([*_UNSHARE, "true"]).returncode:
            pytest.skip("needs iproute2 and namespaces")
        engine = f"--engine={request.config.getoption('engine')}"
        again = [*_UNSHARE, sys.executable, "-m", "pytest", "-q", engine, request.node.nodeid]
        environment = os.environ | {_INSIDE: "1"}
        done = subprocess.run(again, cwd=request.config.rootpath, env=environment)
        assert done.returncode == 0

    functools.update_wrapper(outside, test)
    del outside.__wrapped__  # Or pytest would set up the test's own fixtures out here too.
    return outside


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")
