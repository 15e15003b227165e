"""The core works in an installation from which every built-in package has been deleted."""

import importlib.metadata
import site
import subprocess
import sys
import venv
from pathlib import Path

import httpx
import pytest

import gym_host
import gym_host_example_weather
from gym_host.distribution import get_host_packages
from helpers import commands

BUILTIN_PACKAGES = {path.parent.name for path in Path(__file__).parents[2].glob("builtin/gym_host_*/__init__.py")}


@pytest.fixture(scope="module")
def core_python(tmp_path_factory):
    """Return an interpreter that has the core, example_weather, their dependencies and all their metadata."""
    root = tmp_path_factory.mktemp("core_only")
    venv.create(root, symlinks=True)
    site_packages = Path(site.getsitepackages([str(root)])[0])
    installed = Path(importlib.metadata.distribution("gym-host").locate_file(""))
    paths = [path for path in installed.iterdir() if path.suffix != ".pth" and path.name not in BUILTIN_PACKAGES]
    paths += [Path(package.__file__).parent for package in (gym_host, gym_host_example_weather)]
    for name, path in {path.name: path for path in paths}.items():
        (site_packages / name).symlink_to(path)
    return str(root / "bin/python")


@pytest.fixture
def core_only(core_python, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(commands, "GYM_HOST_COMMAND", [core_python, "-m", "gym_host"])


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_core_serves_an_episode_and_its_tools(core_only, start_host, workers):
    host = start_host("--plugin", "example_weather", "--workers", workers)
    with httpx.Client(base_url=host.url, trust_env=False) as http:
        state = http.post("/v1/episodes").json()
        [access] = state["tool_accesses"]
        assert http.post("/get_weather", json={"city": "Paris"}, headers=access["headers"]).status_code == 200
        state = http.post(f"/v1/episodes/{state['id']}/turns", json={"output": "Done."}).json()
        assert state["result"]["reward"] is not None
        assert [http.get(path).status_code for path in ("/ui", "/reverify_mode")] == [404, 404]


@pytest.mark.slow
def test_help_and_plugin_list_omit_deleted_packages(core_only):
    listed_commands = commands.run_gym_host("--help").stdout.partition("Commands:")[2]
    assert "serve" in listed_commands and "eval" not in listed_commands
    plugins = commands.run_gym_host("plugins").stdout
    assert "environment example_weather" in plugins and "nemo_gym" not in plugins


def test_every_builtin_package_has_an_entry_point():
    assert get_host_packages() == {"gym_host", *BUILTIN_PACKAGES}


def test_importing_a_core_name_does_not_import_the_evaluator():
    source = "import sys; from gym_host import environment; assert 'gym_host_eval' not in sys.modules"
    subprocess.run([sys.executable, "-c", source], check=True)
