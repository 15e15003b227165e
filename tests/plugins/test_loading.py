"""Finding plugins, and attributing load errors."""

import pytest

from gym_host import ConfigurationError, Host
from gym_host.plugins.loading import load_plugins
from gym_host.plugins.manager import PluginManager
from helpers.commands import run_gym_host
from helpers.servers import http_host

HEAD = "from gym_host import *\n"
ENVIRONMENT = "@hookimpl\ndef gym_environments(): return [E]\nclass E(BaseEnvironmentServer):\n"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A directory on `sys.path`, with an installed plugin that fails to import."""
    info = tmp_path / "gym_host_broken-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: gym-host-broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[gym_host]\nbroken = gym_host_broken\n")
    (tmp_path / "gym_host_broken.py").write_text("import a_missing_library\n")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_plugin_names_are_normalized_and_deduplicated():
    assert [plugin.name for plugin in load_plugins(["Example-Counter", "example_counter"])] == ["example_counter"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("exampel_counter", "did you mean 'example_counter'"), ("chess", "pip install"), ("none.py", "no file .*none.py")],
)
def test_an_unknown_name_gets_the_nearest_or_the_install_command(name, message):
    with pytest.raises(ConfigurationError, match=message):
        load_plugins([name])


async def test_broken_plugin_fails_only_when_enabled(site):
    async with Host(["example_counter"]) as host:
        assert (await host.open_episode()).state.status == "waiting"
    with pytest.raises(ConfigurationError, match=r"'broken' does not load: .*a_missing_library.*broken.py, line 1"):
        load_plugins(["broken"])


@pytest.mark.slow
def test_plugins_command_lists_components_and_load_errors(site):
    result = run_gym_host("plugins", env={"PYTHONPATH": str(site)})
    assert result.returncode == 0
    assert "environment example_counter: Bring a counter" in result.stdout
    assert "broken (gym-host-broken 1.0)\n  plugin 'broken' does not load" in result.stdout


async def test_third_party_plugin_may_have_the_name_of_a_default_plugin(site):
    (site / "gym_host_broken-1.0.dist-info/entry_points.txt").write_text("[gym_host]\nweb = gym_host_browsing\n")
    (site / "gym_host_browsing.py").write_text(HEAD + ENVIRONMENT + " name = 'e'\n async def run(self): ...")
    async with http_host("web") as http:
        assert (await http.get("/v1/environments")).json()["environments"][0]["name"] == "e"
        assert (await http.get("/ui")).status_code == 200
    assert run_gym_host("new", site / "run_api").returncode == 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("@hookimpl\ndef gym_enviroments(): ...", "did you mean 'gym_environments'"),
        ("def gym_environments(): ...", "needs the decorator"),
        ("@hookimpl\ndef gym_task_toolsets(tsak): ...", "tsak"),
        ("", "implements no hook"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(1)", "SystemExit"),
        ("@hookimpl\ndef gym_environments(): return [1]", "list of classes"),
        (ENVIRONMENT + " name = 'e'", "E must define run"),
        (ENVIRONMENT + " async def run(self): ...", "E needs a name"),
        (ENVIRONMENT + " name = 'e'\n def run(self): ...", "async def"),
        ("class T:\n @episode_tool\n def verify(self): ...", "'verify' of class T clashes with .* /verify"),
    ],
)
def test_load_error_names_the_plugin_and_the_cause(tmp_path, source, message):
    path = tmp_path / "mine.py"
    path.write_text(HEAD + source)
    with pytest.raises(ConfigurationError, match=f"plugin 'mine' does not load: .*{message}"):
        PluginManager(load_plugins([path]))
