import os
import subprocess
from pathlib import Path

import pytest

from gym_host_sandbox.conformance import BackendConformance


class TestBubblewrap(BackendConformance):
    @pytest.fixture
    def backend_options(self):
        return {"backend": "bubblewrap"}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(os.geteuid() != 0, reason="TestBubblewrap already runs as an ordinary user")
@pytest.mark.parametrize("run_as_user", ["54321"], indirect=True)
def test_bubblewrap_conforms_for_an_ordinary_user(run_as_user):
    script = """
import pathlib, pytest, sys, tempfile
with tempfile.TemporaryDirectory() as directory:
    (path := pathlib.Path(directory, "test_copy.py")).write_text(sys.argv[1])
    sys.exit(pytest.main([f"{path}::TestBubblewrap", "-q", f"--basetemp={directory}/tmp"]))
"""
    subprocess.run([*run_as_user(script), Path(__file__).read_text()], check=True, cwd="/")
