import pytest


def pytest_configure(config):
    """Inspect and its evaluations have warnings of their own. Those of gym-host's code stay errors."""
    for line in ("ignore", "error:::gym_host"):
        config.addinivalue_line("filterwarnings", line)


@pytest.fixture(autouse=True)
def isolate_inspect(monkeypatch, tmp_path):
    """Keep Inspect's traces and caches out of the home directory, and Hugging Face's libraries offline."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
