"""Models that an environment requests by role."""

import json

import pytest
from fastapi import Request

from gym_host import ConfigurationError, Host, ModelSettings, environment
from gym_host.testing import ScriptedModel
from helpers.servers import serve_asgi_app

PLUGIN = """
from gym_host import environment

@environment(tasks=[{"prompt": "One."}, {"prompt": "Two."}])
async def judged(episode):
    judge, helper = episode.model("judge"), episode.model("helper", required=False)
    turn = await (await episode.agent()).respond()
    async with judge:  # which must not close it for the others
        await judge.text(turn.answer)
    return float(await judge.text(turn.answer)) + (helper is not None)

@judged.solution
def solve(task, turn):
    return "Yes."
"""


@pytest.fixture
def run_eval(command, tmp_path):
    (tmp_path / "judged.py").write_text(PLUGIN)
    return lambda *flags: command(
        "eval", "--plugin", "judged.py", "--agent", "reference", "--json", "-o", "out", *flags
    )


def build_role_flags(**fields):
    return [argument for field, value in fields.items() for argument in ("--role", f"judge.{field}={value}")]


def test_a_role_is_recorded_counted_and_compared_on_a_resume(run_eval, gym_model, tmp_path):
    model = gym_model(lambda body: "0.5")
    assert run_eval(*build_role_flags(model="big", url=model.url), "--limit", 1).json["mean_reward"] == 0.5
    assert model.requests[0] == {"model": "big", "messages": [{"role": "user", "content": "Yes."}]}
    rollout = json.loads((tmp_path / "out").read_text())
    assert rollout["run"]["setup"]["roles"] == {"judge": {"model": "big", "api": "chat"}}
    assert rollout["response"]["role_usage"]["judge"]["total_tokens"] == 30 and not rollout["response"].get("usage")
    for other_flags in (
        build_role_flags(model="small", url=model.url),
        [*build_role_flags(model="big"), "--role", "helper.model=m"],
    ):
        result = run_eval(*other_flags)
        assert result.status == 2 and 'roles was {"judge": {"model": "big"' in result.err
    assert (
        run_eval(*build_role_flags(model="big", url=gym_model(lambda body: "1").url, retries=0)).json["mean_reward"]
        == 0.75
    )


def test_unset_role_aborts_the_run_and_the_error_names_the_flag(run_eval, gym_model, tmp_path):
    result = run_eval("--role", "jugde.model=big")
    assert result.status == 2 and "--role judge.model=NAME" in result.err and "'jugde'" in result.err
    (tmp_path / "c.toml").write_text(f'[role.judge]\nmodel = "big"\nurl = "{gym_model(lambda body: "1").url}"\n')
    assert run_eval("--config", "c.toml").json["mean_reward_floor"] == 1


def test_rejected_key_and_misspelt_optional_role_are_reported(run_eval, gym_model):
    result = run_eval(
        *build_role_flags(url=gym_model(lambda body: ScriptedModel.http(401)).url), "--role", "helpr.model=m"
    )
    assert result.status == 2 and "GYM_HOST_ROLE_JUDGE_API_KEY" in result.err and "Is 'helpr' misspelt?" in result.err


@pytest.mark.parametrize(
    ("flag_value", "expected"),
    [
        ("judge.api_key=sk-1234", "set GYM_HOST_ROLE_JUDGE_API_KEY"),
        ("judge.modle=m", "did you mean 'model'"),
        ("judge=m", "write --role judge.model=NAME"),
        ("judge.model", "has no value"),
        ("judge.retries=-1", "role 'judge' is wrong: retries"),
        ("a judge.model=m", "cannot name a role"),
    ],
)
def test_invalid_role_flag_is_rejected(run_eval, flag_value, expected):
    result = run_eval("--role", flag_value)
    assert result.status == 2 and expected in result.err and "sk-1234" not in result.err


async def test_role_key_overrides_openai_api_key_and_operator_settings_override_defaults(monkeypatch):
    requests = []

    async def app(scope, receive, send):
        request = Request(scope, receive)
        requests.append((request.headers["authorization"], (await request.json())["model"], scope["path"]))
        await ScriptedModel.http(200, {"choices": [{"message": {"content": "1"}}]})(scope, receive, send)

    @environment(tasks=[{}])
    async def call_roles(episode):
        for name in ("my-judge", "user"):
            await episode.model(name, default=ModelSettings(model="default", url=url)).text("Well?")
        return 1

    monkeypatch.setenv("OPENAI_API_KEY", "shared")
    monkeypatch.setenv("GYM_HOST_ROLE_MY_JUDGE_API_KEY", "own")
    async with (
        serve_asgi_app(app) as url,
        Host([call_roles], roles={"my_judge": ModelSettings(model="chosen")}) as host,
    ):
        assert (await host.open_episode()).state.result.reward == 1
    assert requests == [
        ("Bearer own", "chosen", "/chat/completions"),
        ("Bearer shared", "default", "/chat/completions"),
    ]
    with pytest.raises(ConfigurationError, match="no field 'name'"):
        await Host([call_roles], roles={"user": {"name": "m"}}).__aenter__()


@pytest.mark.parametrize("option", ["roles", "settings"])
def test_probes_simulator_is_a_role_and_keeps_its_settings(gym_play, gym_model, option):
    url = gym_model(["It is late."]).url
    values = {"roles": {"simulator": {"url": url}}, "settings": {"simulator_model_url": url}}
    result = gym_play(["probe"], [ScriptedModel.call("get_order", {"id": 8}), "Done."], **{option: values[option]})
    assert result.tool_calls[0]["output"] == "It is late."
    assert result.response["role_usage"]["simulator"]["total_tokens"] == 15
