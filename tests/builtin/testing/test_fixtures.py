"""The public pytest fixtures."""

import httpx
import pytest

from gym_host import EpisodeError
from gym_host.testing import ScriptedModel

COUNTER = ["example_counter"]
INCREMENT_CALL = ScriptedModel.call("increment_counter", {"count": 3})


def test_gym_play_runs_script_or_reference_solution(gym_play):
    assert gym_play(COUNTER, [INCREMENT_CALL, "Done."]).tool_calls[0]["output"] == 6
    assert [gym_play(COUNTER, script).reward for script in ([INCREMENT_CALL, "Done."], "Done.", None)] == [1, 0, 1]


def test_gym_play_raises_for_failed_episode(gym_play):
    with pytest.raises(EpisodeError, match="no more replies"):
        gym_play(COUNTER, [INCREMENT_CALL])


async def test_gym_serve_and_gym_model_respond_while_async_test_blocks(gym_model, gym_serve):
    model = gym_model([INCREMENT_CALL, "Done."])
    url = gym_serve(COUNTER, model_url=model.url)
    row = {"prompt": "Add 3.", "initial_count": 3, "expected_count": 6}
    assert httpx.post(f"{url}/run", json=row, trust_env=False).json()["reward"] == 1
    assert model.requests[1]["messages"][-1]["content"] == "6"
