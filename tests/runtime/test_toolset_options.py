"""`--toolset`, `[toolset.NAME]` and `gym-host tools`."""

import re
import shlex

import pytest

import gym_host as gh

TOOLSET_SOURCE = '''
import gym_host as gh

class Files:
    async def __aenter__(self):
        self.owner = {owner!r}

    async def __aexit__(self, *details):
        pass

    @gh.episode_tool
    async def read_file(self, path: str = "") -> str:
        """Read a file."""
        return self.owner

    @gh.episode_tool
    async def write_file(self) -> str:
        """Write a file."""
        return self.owner

@gh.hookimpl
def gym_toolsets():
    return [Files]
'''


@pytest.fixture
def plugins(tmp_path):
    for name in ("local", "remote"):
        (tmp_path / f"{name}.py").write_text(TOOLSET_SOURCE.format(owner=name))
    return [tmp_path / "local.py", tmp_path / "remote.py"]


async def test_prefixed_tool_calls_its_own_toolset(plugins):
    async with gh.Host(plugins, toolset={"remote": {"prefix": "r_", "exclude": ["write_*"]}}) as host:
        episode = await host.open_episode()
        assert [tool["name"] for tool in episode.tools] == ["read_file", "write_file", "r_read_file"]
        assert [(await episode.call(name)).text for name in ("read_file", "r_read_file")] == ["local", "remote"]
        assert (await episode.call("r_write_file")).status == 404


def test_flag_in_the_clash_error_resolves_the_clash(command, plugins):
    arguments = ["tools", "--plugin", "local.py", "--plugin", "remote.py"]
    clash = command(*arguments)
    assert clash.status == 2
    flag = shlex.split(re.search(r"--toolset\s+\S+", clash.err)[0])
    assert "  remote_read_file (remote)\n    Read a file.\n    {" in command(*arguments, *flag).out


@pytest.mark.parametrize("name", ["eval", "tools"])
def test_clash_with_a_tool_of_the_environment_is_an_operator_error(command, tmp_path, name):
    (tmp_path / "extra.py").write_text(TOOLSET_SOURCE.format(owner="extra").replace("read_file", "get_weather"))
    arguments = [name, "--plugin", "example_weather", "--plugin", "extra.py"]
    arguments += ["--agent", "reference", "-o", "out.jsonl"] if name == "eval" else []
    clash = command(*arguments)
    assert clash.status == 2 and "--toolset extra.prefix=extra_" in clash.err
    assert not any(path.read_text() for path in tmp_path.glob("out.jsonl"))
    assert command(*arguments, "--toolset", "extra.prefix=extra_").status == 0


def test_config_file_assigns_toolsets_to_environments_and_flags_override_it(command, plugins, tmp_path):
    (tmp_path / "gym.toml").write_text(
        'plugin = ["example_counter", "example_weather", "local.py", "remote.py"]\n'
        '[toolset.local]\nenvironments = ["example_counter"]\ninclude = ["write_file"]\n'
        '[toolset.remote]\nenvironments = "example-weather"\n'
    )
    tools = command("tools", "--config", "gym.toml", "--toolset", "local.include=read_file", "--json").json
    assert [(tool["environment"], tool["owner"], tool["name"]) for tool in tools if "_file" in tool["name"]] == [
        ("example_counter", "local", "read_file"),
        ("example_weather", "remote", "read_file"),
        ("example_weather", "remote", "write_file"),
    ]
    assert tools[0]["owner"] == "example_counter" and tools[0]["parameters"]["type"] == "object"


@pytest.mark.parametrize(
    ("toolset", "expected"),
    [
        ({"locl.prefix": "a"}, "no enabled toolset; did you mean 'local'"),
        ({"local.prefx": "a"}, "did you mean 'prefix'"),
        ({"prefix": "a"}, "NAME.FIELD=VALUE"),
        ({"local.prefix": "a."}, "prefix: String should match"),
        ({"local.exclude": "read_file, writ_file"}, "'writ_file'.* did you mean 'write_file'"),
        ({"local.include": '["list_*"]'}, r"names 'list_\*'"),
        ({"local.environments": "example_countr"}, "did you mean 'example_counter'"),
        ({"example_counter.prefix": "a"}, "its grader depends on them"),
    ],
)
async def test_invalid_option_is_rejected_at_start(plugins, toolset, expected):
    with pytest.raises(gh.ConfigurationError, match=expected):
        async with gh.Host(["example_counter", plugins[0]], toolset=toolset):
            pass


def test_resume_compares_the_options(plugins, tmp_path):
    def evaluate(**toolset):
        options = {"agent": "reference", "output": tmp_path / "out.jsonl", "eval_workers": 0, "limit": 1}
        return gh.evaluate(["example_counter", plugins[0]], toolset={"local": toolset}, **options)

    evaluate(include="read_file,write_file")
    assert evaluate(include=["write_file", "read_file"]).summary["episodes"] == 1
    for changed in ({}, {"include": "read_file"}, {"include": "read_file,write_file", "prefix": "a_"}):
        with pytest.raises(gh.ConfigurationError, match=r"toolset was .* earlier value of --toolset"):
            evaluate(**changed)
