import os

import pytest


@pytest.fixture
def url(clean_environment, monkeypatch):
    assert "REAL_MODEL_URL" in os.environ, "set REAL_MODEL_URL; see tests/README.md"
    monkeypatch.setenv("OPENAI_API_KEY", os.environ.get("REAL_MODEL_KEY", ""))
    return os.environ["REAL_MODEL_URL"]
