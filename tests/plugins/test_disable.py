"""`--disable NAME` disables a built-in plugin."""

import json

import pytest

from gym_host import ConfigurationError, Host, TaskToolset, episode_tool
from gym_host.testing import check_plugin
from helpers.commands import run_gym_host
from helpers.environments import define_environment, define_tool_environment
from helpers.servers import create_http_client, http_host, open_episode

ROUTES = {
    "nemo_gym": [
        "POST /seed_session",
        "POST /verify",
        "POST /close_session",
        "POST /aggregate_metrics",
        "GET /reverify_mode",
    ],
    "mcp": ["POST /mcp"],
    "web": ["GET /ui", "GET /docs", "GET /ui/shared/base.css"],
}
SPY = """
import sys
from fastapi import APIRouter
from gym_host import hookimpl

@hookimpl
def gym_routes():
    router = APIRouter()
    router.get("/modules")(lambda: list(sys.modules))
    return router
"""


@pytest.mark.parametrize("name", ROUTES)
async def test_disabled_plugin_has_no_routes_and_its_implementation_is_not_imported(name, start_host, tmp_path):
    (spy := tmp_path / "spy.py").write_text(SPY)
    host = start_host("--plugin", "example_counter", "--plugin", spy, "--agent", "reference", "--disable", name)
    async with create_http_client(host.url) as http:
        state, token = await open_episode(http)
        for route in ROUTES[name]:
            assert [(await http.request(*route.split(), headers=headers)).status_code for headers in ({}, token)] == [
                404
            ] * 2
        kinds = [access["kind"] for access in state["tool_accesses"]]
        assert kinds == (["direct_http"] if name == "mcp" else ["direct_http", "mcp"])
        assert (await http.post("/run", json={"task_id": "add-3"})).json()["reward"] == 1
        modules = (await http.get("/v1/plugins/spy/modules")).json()
    # The modules that declare flags are imported before --disable is parsed.
    declarations = {"gym_host_mcp", "gym_host_mcp.options", "gym_host_nemo_gym", "gym_host_nemo_gym.options"}
    imported = {module for module in modules if module.partition(".")[0] in (name, f"gym_host_{name}")}
    assert "gym_host.server.run_api" in modules and imported <= declarations


@pytest.mark.parametrize("tool", ["verify", "mcp", "ui"])
async def test_route_names_of_disabled_plugins_stay_reserved(tool):
    async def run(self, request, cleanup):
        await self.serve_tools(request, TaskToolset([{"name": tool}], print), cleanup)

    async with http_host(define_environment(run), disable=list(ROUTES)) as http:
        assert f"clashes with the host's route /{tool}" in (await http.post("/v1/episodes")).text


class Tools:
    @episode_tool
    async def look(self) -> None: ...


@pytest.mark.slow
def test_remote_eval_works_with_all_optional_plugins_disabled(gym_serve):
    async def solve(self, task, turn): ...

    counted = define_tool_environment(Tools, solve=solve, metrics=lambda self, rollouts: {"seen": len(list(rollouts))})
    url = gym_serve([counted], agent="reference", disable=list(ROUTES))
    summary = json.loads(run_gym_host("eval", "--url", url, "--repeats", 2, "--json").stdout)
    assert (summary["mean_reward"], summary["metrics"]) == (1, {"seen": 2})


def test_check_skips_the_session_contract_when_nemo_gym_is_disabled():
    assert "nemo_gym is disabled" in check_plugin(["example_counter"], disable="nemo_gym", limit=1)


@pytest.mark.parametrize("name", ["nemo", "run_api"])
async def test_only_optional_plugins_can_be_disabled(name):
    with pytest.raises(ConfigurationError, match=f"cannot leave out '{name}'.*nemo_gym"):
        await Host(["probe"], disable=[name]).__aenter__()


@pytest.mark.slow
def test_variable_and_config_file_disable_plugins(tmp_path):
    (config := tmp_path / "host.toml").write_text('disable = ["web"]')
    for arguments, variables in ((["--config", config], {}), ([], {"GYM_HOST_DISABLE": "mcp,web"})):
        result = run_gym_host("tasks", "--plugin", "web", *arguments, env=variables)
        assert result.returncode == 2 and "leave out --disable web" in result.stderr


@pytest.mark.slow
def test_missing_agent_error_mentions_disable():
    assert (
        "leave out --disable" in run_gym_host("--plugin", "probe", "--disable", "nemo_gym", "--agent", "remote").stderr
    )
