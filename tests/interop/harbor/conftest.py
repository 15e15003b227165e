import subprocess
import sys

import pytest

from gym_host_sandbox.docker.testing import start_podman
from interop.harbor.feature_tasks import PUBLIC_ADDRESS


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A private engine, whose only reachable address has a web server."""
    with start_podman() as service:
        prefix = service.command_prefix
        subprocess.run([*prefix, "ip", "address", "add", f"{PUBLIC_ADDRESS}/32", "dev", "lo"], check=True)
        options = ["--bind", PUBLIC_ADDRESS, "--directory", tmp_path_factory.mktemp("public"), "8080"]
        # It is killed with the service's PID namespace.
        server = subprocess.Popen([*prefix, sys.executable, "-m", "http.server", *options], stderr=subprocess.DEVNULL)
        yield service
    server.wait(timeout=60)
