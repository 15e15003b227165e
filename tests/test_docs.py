"""Check that the manual covers every hook, public name, command, flag and route, and that links and examples work."""

import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
from annotationlib import Format
from importlib import import_module
from pathlib import Path

import pytest
import typer
from websockets.asyncio.client import connect

from gym_host import Host
from gym_host.cli.app import build_app
from gym_host.plugins import hookspecs
from gym_host.testing import ScriptedModel
from gym_host.tools.names import RESERVED_NAMES
from helpers.commands import GYM_HOST_COMMAND
from helpers.servers import http_host

ROOT = Path(__file__).parents[1]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PLUGIN_READMES = sorted(ROOT.glob("plugins/*/README.md"))
MANUAL = [*DOCS, *PLUGIN_READMES]
PAGES = [*MANUAL, *ROOT.glob("*.md"), *ROOT.glob("deploy/*.md"), *ROOT.glob("tests/README.md")]


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def find_undocumented_names(names, text):
    """Return the `names` that appear in no code span of `text`."""
    spans = " ".join(re.findall("`+([^`]+)`+", text))
    return [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", spans)]


@pytest.mark.parametrize("hook", hookspecs.HOOKS)
def test_each_hook_has_a_heading_with_its_arguments(hook):
    signature = inspect.signature(getattr(hookspecs, hook), annotation_format=Format.FORWARDREF)
    arguments = ", ".join(signature.parameters)
    assert f"### `{hook}({arguments})`" in read_page("hooks.md")


@pytest.mark.parametrize(
    ("module", "name"), [("gym_host", "api.md"), ("gym_host.testing", "testing.md"), ("gym_host.trl", "training.md")]
)
def test_each_public_name_is_documented(module, name):
    assert find_undocumented_names(import_module(module).__all__, read_page(name)) == []


def test_each_fixture_and_reserved_name_is_documented():
    fixtures = [name for name in dir(import_module("pytest_gym_host")) if name.startswith("gym_")]
    assert fixtures and find_undocumented_names(fixtures, read_page("testing.md")) == []
    assert find_undocumented_names(RESERVED_NAMES, read_page("api.md")) == []


def test_each_command_and_flag_is_documented():
    commands = typer.main.get_command(build_app()).commands
    assert find_undocumented_names([f"gym-host {name}" for name in commands], read_page("commands.md")) == []
    flags = {flag for command in commands.values() for parameter in command.params for flag in parameter.opts}
    assert (
        find_undocumented_names(
            sorted(flag for flag in flags if flag.startswith("--")), "".join(map(Path.read_text, MANUAL))
        )
        == []
    )


async def test_each_route_is_documented():
    async with http_host("probe") as http:
        paths = (await http.get("/v1/openapi.json")).json()["paths"]
    assert "/run" in paths and find_undocumented_names(paths, read_page("http.md")) == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(path):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_codex_settings_match_in_example_playground_and_manual():
    server = ROOT / "examples/codex/server.toml"
    assert not server.is_symlink(), "a symlink breaks when the directory is copied"
    assert server.read_text() == (ROOT / "builtin/gym_host_web/codex.toml").read_text()
    assert server.read_text() in read_page("command-agents.md")


def test_index_lists_every_page():
    assert [path.name for path in DOCS if f"({path.name}" not in read_page("README.md")] == ["README.md"]


def test_readme_names_every_plugin():
    plugins = [path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml")]
    assert find_undocumented_names(plugins, (ROOT / "README.md").read_text()) == []


def run_hook_example(hook, directory):
    """Write the plugin under the heading of `hook` to `directory`, and run the section's commands.

    Return the plugin's path and the commands' stdout.
    """
    section = re.search(rf"^### `{hook}\(.*?(?=^##|\Z)", read_page("hooks.md"), re.DOTALL | re.MULTILINE)[0]
    [(name, source)] = re.findall(r'```python title="(.+?)"\n(.*?)```', section, re.DOTALL)
    (directory / name).write_text(source, encoding="utf-8")
    stdout = ""
    for line in re.findall("^gym-host (.*)", section, re.MULTILINE):
        command = [*GYM_HOST_COMMAND, *shlex.split(line, comments=True)]
        process = subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8")
        assert process.returncode == 0, process.stderr
        stdout += process.stdout
    return directory / name, stdout


def load_rollouts(directory):
    return [json.loads(line) for line in (directory / "rollouts.jsonl").read_bytes().splitlines()]


def test_each_hook_has_a_test_of_its_example():
    assert [
        hook for hook in hookspecs.HOOKS if not any(name.startswith(f"test_{hook}_example") for name in globals())
    ] == []


def test_gym_environments_example_grades_the_capital(tmp_path, gym_play):
    plugin, _ = run_hook_example("gym_environments", tmp_path)
    assert [rollout["reward"] for rollout in load_rollouts(tmp_path)] == [1]
    assert [gym_play([plugin], [answer]).reward for answer in ("Lima.", "Lima or Cusco")] == [1, 0]


async def test_gym_toolsets_example_adds_a_tool(tmp_path):
    plugin, stdout = run_hook_example("gym_toolsets", tmp_path)
    assert re.search('"increment_counter".*"roll"', stdout)
    async with Host(["example_counter", plugin]) as host:
        assert (await (await host.open_episode()).call("roll")).output in range(1, 7)


async def test_gym_task_toolsets_example_adds_a_tool_only_to_tasks_with_a_hint(tmp_path):
    plugin, _ = run_hook_example("gym_task_toolsets", tmp_path)
    async with Host([plugin]) as host:
        episode_with_hint = await host.open_episode(task={"prompt": "Guess.", "hint": "It is odd."})
        assert (await episode_with_hint.call("get_hint")).text == "It is odd."
        assert (await host.open_episode(task={"prompt": "Guess."})).tools == []


@pytest.mark.slow
def test_gym_agents_example_repeats_the_prompt(tmp_path):
    run_hook_example("gym_agents", tmp_path)
    rollouts = load_rollouts(tmp_path)
    answers = [rollout["response"]["output"][-1]["content"][0]["text"] for rollout in rollouts]
    assert rollouts and answers == [rollout["task"]["prompt"] for rollout in rollouts]


@pytest.mark.slow
def test_gym_episode_finished_example_writes_each_score(tmp_path):
    run_hook_example("gym_episode_finished", tmp_path)
    scores = sorted((tmp_path / "scores.txt").read_text().splitlines())
    assert scores == ["add-3 1.0", "double 1.0", "reach-100 1.0", "subtract-4 1.0"]


@pytest.mark.slow
def test_gym_evaluation_finished_example_logs_the_run(tmp_path):
    run_hook_example("gym_evaluation_finished", tmp_path)
    assert (tmp_path / "runs.txt").read_text() == "mean 1.0, 4 solved\n"


async def test_gym_routes_example_serves_http_and_websocket_routes(tmp_path):
    plugin, _ = run_hook_example("gym_routes", tmp_path)
    call = {"id": "1", "type": "function", "function": {"name": "increment_counter", "arguments": '{"count": 3}'}}
    async with http_host("example_counter", plugin) as http:
        assert (await http.get("/v1/plugins/live/prompts/add-3")).json() == {"prompt": "Add 1, then 2."}
        missing = await http.get("/v1/plugins/live/prompts/other")
        assert (missing.status_code, missing.json()) == (404, {"detail": "There is no task 'other'."})
        url = str(http.base_url.copy_with(scheme="ws", path="/v1/plugins/live/play"))
        async with connect(url, proxy=None) as socket:
            assert json.loads(await socket.recv())["messages"] == [{"role": "user", "content": "Add 1, then 2."}]
            await socket.send(json.dumps({"role": "assistant", "tool_calls": [call]}))
            assert json.loads(await socket.recv())["input"][0]["output"] == "6"
            await socket.send(json.dumps({"role": "assistant", "content": "Done."}))
            assert [json.loads(state)["result"]["reward"] async for state in socket] == [1]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_sandbox_example_rewards_only_a_fixed_program(tmp_path, gym_play):
    (plugin := tmp_path / "calc.py").write_text(
        re.findall('title="calc.py"\n(.*?)```', read_page("../plugins/sandbox/README.md"), re.S)[0]
    )
    assert [gym_play([plugin], script).reward for script in (None, ["It is fixed."])] == [1, 0]


def test_run_in_process_example_scores_slow_and_invalid_patterns_zero(tmp_path, gym_play):
    (plugin := tmp_path / "pattern.py").write_text(
        re.findall('title="pattern.py"\n(.*?)```', read_page("isolation.md"), re.S)[0]
    )
    assert [gym_play([plugin], [answer]).reward for answer in ("a{40}b", "(a+)+c", "(")] == [1, 0, 0]


def run_opening_example(page_name, directory, model_url=""):
    """Write the files before the page's first subheading to `directory`, run its commands and return their output."""
    opening = read_page(page_name).partition("\n## ")[0]
    for name, content in re.findall(r'```\w+ title="(.+?)"\n(.*?)```', opening, re.DOTALL):
        (directory / name).write_text(content, encoding="utf-8")
    [script] = re.findall("```sh\n(.*?)```", opening, re.DOTALL)
    output = ""
    for line in script.replace("\\\n", "").replace("URL", model_url).splitlines():
        program, *arguments = shlex.split(line)
        command = [*{"gym-host": GYM_HOST_COMMAND, "python": [sys.executable]}[program], *arguments]
        process = subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8")
        assert process.returncode == 0, f"{line}\n{process.stdout}\n{process.stderr}"
        output += process.stdout + process.stderr
    return output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page_name", "expected_output"),
    [
        ("data.md", "capital of Peru"),
        ("hooks.md", "finished: add-3 1.0"),
        ("testing.md", "1 passed"),
    ],
)
def test_opening_example_prints_the_expected_output(page_name, expected_output, tmp_path):
    assert expected_output in run_opening_example(page_name, tmp_path)


@pytest.mark.slow
def test_probe_example_is_solved_by_the_reference_agent(tmp_path):
    run_opening_example("probe.md", tmp_path)
    assert [rollout["reward"] for rollout in load_rollouts(tmp_path)] == [1]


@pytest.mark.slow
def test_isolation_example_command_evaluates_a_model(tmp_path, gym_model):
    assert re.search(r"Mean reward +1\.000", run_opening_example("isolation.md", tmp_path, gym_model(["a{40}b"]).url))


@pytest.mark.slow
@pytest.mark.parametrize(("order_id", "expected_reward"), [(7, 0.875), (8, 0)])
def test_support_example_combines_tools_a_simulated_user_and_a_judge(order_id, expected_reward, tmp_path, gym_model):
    cancel_call = ScriptedModel.call("cancel_order", {"order_id": order_id})
    model = gym_model(["Which order?", "Order 7, please.", cancel_call, "It is cancelled.", "[END]", "Score: 0.5"])
    run_opening_example("api.md", tmp_path, model.url)
    [rollout] = load_rollouts(tmp_path)
    assert rollout["reward"] == expected_reward
    assert "You want to cancel order 7." in json.dumps(model.requests[1])
    assert "Order 7, please." in json.dumps(model.requests[2])
    judge_requests = model.requests[5:]
    assert len(judge_requests) == (1 if expected_reward else 0)
    assert all("It is cancelled." in json.dumps(request) for request in judge_requests)


@pytest.mark.parametrize("readme", PLUGIN_READMES, ids=lambda path: path.parent.name)
def test_plugin_readme_opens_with_its_install_command(readme):
    first_script = re.search("```sh\n(.*?)```", readme.read_text(encoding="utf-8"), re.DOTALL)[1]
    assert re.search(rf"^pip install .*\./plugins/{readme.parent.name}\b", first_script, re.MULTILINE)


def test_architecture_page_names_existing_paths():
    roots = [ROOT, ROOT / "core/gym_host", ROOT / "builtin", ROOT / "builtin/gym_host_command_agent"]
    paths = re.findall(r"`(\w[\w/]*(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
    assert paths and [path for path in paths if not any((root / path).exists() for root in roots)] == []
