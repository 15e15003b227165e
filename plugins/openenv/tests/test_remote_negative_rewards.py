"""A server with negative rewards needs `unfinished_reward`, or stopping early would score best."""

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel

from .remote_helpers import PLUGINS, RIGHT
from .remote_server import (
    AdditionEnvironment,
    WalkEnvironment,
    WordGameEnvironment,
    make_observation,
    make_scripted_environment,
    make_tool_reply,
    run_fake_server,
)


def evaluate_server(server, model, output, **settings):
    options = {"model": "m", "model_url": model.url, "eval_workers": 0, "progress": False}
    return gh.evaluate(PLUGINS, settings={"url": server.url, "size": 1, **settings}, output=output, **options)


@pytest.mark.parametrize(
    ("environment", "reply"),
    [
        (WalkEnvironment, ScriptedModel.call("take_action", RIGHT)),
        (make_scripted_environment(make_observation(None, -1, True)), ScriptedModel.call("take_action", RIGHT)),
        (
            make_scripted_environment(make_tool_reply("add", "0", reward=-0.5), base=AdditionEnvironment),
            ScriptedModel.call("add", {}),
        ),
        (
            make_scripted_environment(make_observation(None, 0), make_observation(None, -1), base=WordGameEnvironment),
            "plum",
        ),
    ],
    ids=["step", "last step", "tool", "reply"],
)
def test_a_negative_reward_stops_the_run(environment, reply, gym_model, tmp_path):
    output = tmp_path / "rollouts.jsonl"
    with run_fake_server(environment) as server, pytest.raises(gh.ConfigurationError, match="--set unfinished_reward="):
        evaluate_server(server, gym_model(lambda _: reply), output)
    assert not output.exists() or not any("reward" in rollout for rollout in gh.read_rollouts(output))


def test_with_unfinished_reward_winning_beats_stopping(gym_model, tmp_path):
    means = []
    with run_fake_server(WalkEnvironment) as server:
        for index, reply in enumerate(["I quit.", ScriptedModel.call("take_action", RIGHT)]):
            model = gym_model(lambda _, reply=reply: reply)
            run = evaluate_server(server, model, tmp_path / f"{index}.jsonl", reward="sum", unfinished_reward=-25)
            means.append(run.summary["mean_reward"])
    assert means == [-25, 0.75]
