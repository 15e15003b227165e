import pytest

from gym_host_sandbox.conformance import BackendConformance
from gym_host_sandbox.docker.testing import IMAGE


class TestDocker(BackendConformance):
    @pytest.fixture
    def backend_options(self):
        return {"backend": "docker", "image": IMAGE}
