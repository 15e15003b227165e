import os

import pytest
from hypothesis import settings

from helpers.commands import (
    command,  # noqa: F401
    start_host,  # noqa: F401
)
from helpers.fake_clock import clock  # noqa: F401

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test that starts a server process as slow, before `-m` selects."""
    for item in items:
        if "start_host" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """Remove the developer's `GYM_HOST_*` and `OPENAI_*` environment variables, and hide the default Docker socket."""
    monkeypatch.setenv("DOCKER_HOST", os.environ.get("DOCKER_HOST", "unix:///nonexistent/docker.sock"))
    for name in list(os.environ):
        if name.startswith(("GYM_HOST_", "OPENAI_")):
            monkeypatch.delenv(name)
