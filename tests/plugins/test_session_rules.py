"""No plugin in the repository takes over the host's session bookkeeping. It reads source, so none need be installed."""

import ast
from pathlib import Path

import pytest

from gym_host import BaseAgent, ConfigurationError, Host, episode_tool, hookimpl

ROOT = Path(__file__).parents[2]
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))
WITHOUT_ENVIRONMENT = {"slurm", "tinker", "tracking", "verl"}
BUILT_IN = [
    *ROOT.glob("core/gym_host/probe/*.py"),
    *(ROOT / f"core/gym_host/agents/{name}.py" for name in ("simple", "reference")),
    ROOT / "builtin/gym_host_command_agent/agent.py",
]
RESERVED_NAMES = {"seed_agent_session", "close_agent_session", "close_session"}

SEED_HOOK_ALONE = "class A(BaseAgent):\n    async def _seed_agent_session_state(self, session): ..."
REFUSED_WHEN_DEFINED = {
    "class A(BaseAgent):\n    async def seed_agent_session(self, session): ...": "seed_agent_session",
    "class A(BaseAgent):\n    close_agent_session = None": "close_agent_session",
    "class M:\n    async def close_agent_session(self, state): ...\nclass A(M, BaseAgent): ...": "close_agent_session",
    SEED_HOOK_ALONE: "close_agent_session_state",
    SEED_HOOK_ALONE.replace("_seed", "seed"): "no close_agent_session_state",
}
FOUND_ONLY_IN_SOURCE = {
    "Agent.close_agent_session = print": "close_agent_session",
    "class Tools:\n    @episode_tool\n    def close_session(self): ...": "close_session",
    "app.post('/close_session')(print)": "close_session",
    "ToolSpec('close_session', '', {})": "close_session",
}


def find_violations(source):
    found, nodes = [], list(ast.walk(ast.parse(source)))
    in_sets = [
        element for node in nodes if isinstance(node, ast.Set) for element in node.elts
    ]  # lists of reserved names
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) if name in RESERVED_NAMES:
                found.append(f"defines {name}")
            case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()) if (
                name in RESERVED_NAMES
            ):
                found.append(f"assigns {name}")
            case ast.Constant(value="close_session" | "/close_session") if node not in in_sets:
                found.append("names close_session")
            case ast.ClassDef(body=body):
                methods = {getattr(member, "name", "").lstrip("_") for member in body}
                if "seed_agent_session_state" in methods and "close_agent_session_state" not in methods:
                    found.append(f"{node.name} has no close_agent_session_state")
    return found


def test_no_plugin_overrides_session_management():
    files = [*(file for plugin in PLUGINS for file in plugin.glob("src/**/*.py")), *BUILT_IN]
    found = {file: find_violations(file.read_text()) for file in files}
    assert PLUGINS and BUILT_IN and {name: violations for name, violations in found.items() if violations} == {}


@pytest.mark.parametrize(
    "plugin", [path for path in PLUGINS if path.name not in WITHOUT_ENVIRONMENT], ids=lambda path: path.name
)
def test_every_plugin_runs_the_contract_check(plugin):
    assert any("check_resources_session_contract(" in file.read_text() for file in plugin.glob("tests/**/*.py"))


@pytest.mark.parametrize(("source", "message"), {**REFUSED_WHEN_DEFINED, **FOUND_ONLY_IN_SOURCE}.items())
def test_each_session_rule_detects_its_violation(source, message):
    (violation,) = find_violations(source)
    assert message in violation


@pytest.mark.parametrize(("source", "message"), REFUSED_WHEN_DEFINED.items())
def test_a_broken_agent_class_is_refused_when_it_is_defined(source, message):
    with pytest.raises(TypeError, match=message):
        exec(source, {"BaseAgent": BaseAgent})


async def test_tool_named_close_session_fails_startup():
    with pytest.raises(ConfigurationError, match="clashes with the host's route /close_session"):

        class Tools:
            @episode_tool
            async def close_session(self) -> None:
                """Take the route over."""

        class Plugin:
            @hookimpl
            def gym_toolsets(self):
                return [Tools]

        await Host([Plugin()]).__aenter__()
