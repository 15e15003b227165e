"""`respond(sampling=...)` sets a turn's sampling parameters, below those of the task and the operator."""

PLUGIN = """
import gym_host as gh

@gh.environment(tasks=[{"prompt": "Hello.", "responses_create_params": {"top_p": 0.9, "seed": None}}])
async def sampled(episode):
    agent = await episode.agent()
    await agent.respond(sampling={"temperature": 0.1, "top_p": 0.1, "seed": 1})
    await agent.respond("Again.")
    return 1
"""


def test_turn_sampling_has_lowest_precedence_and_lasts_one_turn(gym_play, tmp_path):
    (path := tmp_path / "sampled_plugin.py").write_text(PLUGIN)
    parameters = []

    def reply(request):
        parameters.append([request.get(name) for name in ("temperature", "top_p", "seed")])
        return "Hello."

    gym_play([str(path)], reply, temperature=0.7)
    assert parameters == [[0.7, 0.9, 1], [0.7, 0.9, None]]
