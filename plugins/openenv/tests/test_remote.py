"""The observations, actions and rewards of `openenv_remote`."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gym_host as gh
from gym_host.testing import ScriptedModel, check_resources_session_contract
from gym_host.tools.names import RESERVED_NAMES
from gym_host_openenv.remote.actions import ActionSchema, make_valid_tool_names
from gym_host_openenv.remote.environment import RemoteEnvironment
from gym_host_openenv.remote.observations import ObservationRenderer, render_tool_output
from gym_host_openenv.remote.settings import RemoteSettings
from helpers.image_plugin import PNG, RED_PIXEL

from .remote_helpers import LEFT, PLUGINS, RIGHT, make_host, open_remote_episode, play_moves
from .remote_server import (
    AdditionEnvironment,
    WalkEnvironment,
    WordGameEnvironment,
    make_action_schema,
    make_error,
    make_observation,
    make_scripted_environment,
    make_tool_reply,
    run_fake_server,
)

seeded_settings = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def make_environment_with_observation(observation, base=WalkEnvironment):
    return type("Started", (base,), {"reset": lambda self, **_: make_observation(observation)})


def test_resources_session_contract_with_single_session_server():
    with run_fake_server(AdditionEnvironment) as server:
        check_resources_session_contract(PLUGINS, settings={"url": server.url})


def test_model_calls_server_tools_and_gets_reward(gym_play):
    script = [ScriptedModel.call("add", {"a": 2, "b": 3}), ScriptedModel.call("submit", {"a": 5})]
    with run_fake_server(AdditionEnvironment) as server:
        result = gym_play(PLUGINS, script, settings={"url": server.url})
    assert (result.reward, result.ending, result.steps, result.stop_reason) == (1, "done", 2, "ended_by_tool")
    assert [call["output"] for call in result.tool_calls] == ["5", "The episode is over."]
    assert server.get_sent_data("step")[1] == {"type": "call_tool", "tool_name": "add", "arguments": {"a": 2, "b": 3}}
    opening = json.dumps(result.responses_create_params["input"])
    assert "What is 2 + 3?" in opening
    assert "ground_truth" not in opening
    assert "Fake environment" not in opening


async def test_the_action_schema_becomes_a_tool():
    async with open_remote_episode(WalkEnvironment) as (episode, server):
        (tool,) = episode.tools
        assert (tool["name"], tool["description"]) == ("take_action", "One move.")
        assert tool["parameters"] == {
            "type": "object",
            "additionalProperties": False,
            "properties": {"move": {"type": "string", "enum": ["left", "right"]}},
            "required": ["move"],
        }
        assert re.fullmatch(r"Walk to position 2\.\n\nUse the tools .*\n\nposition: 0", episode.messages[0]["content"])
        assert (await episode.call("take_action", {"move": "up"})).is_error
        assert (await episode.call("take_action", {**RIGHT, "metadata": {}})).is_error
        assert (await episode.call("take_action", RIGHT)).output == "position: 1"
        assert server.get_sent_data("step") == [RIGHT]  # and no list_tools, which a lenient server would play


def test_a_recursive_schema_keeps_its_definitions():
    node = make_action_schema({"children": {"type": "array", "items": {"$ref": "#/$defs/Node"}}})
    (tool,) = ActionSchema({"$defs": {"Node": node}, "$ref": "#/$defs/Node"}, None).to_tool_definitions()
    assert list(tool["input_schema"]["properties"]) == ["children"]
    assert tool["input_schema"]["$defs"] == {"Node": node}


def test_each_action_of_a_union_is_a_tool():
    kinds = {name: make_action_schema({field: {"type": "integer"}}, title=name) for name, field in ["Ax", "By"]}
    schema = {"$defs": kinds, "anyOf": [{"$ref": f"#/$defs/{name}"} for name in kinds]}
    tools = ActionSchema(schema, None).to_tool_definitions()
    assert [(tool["name"], *tool["input_schema"]["properties"]) for tool in tools] == [("A", "x"), ("B", "y")]


async def test_server_rejecting_list_tools_gets_tool_from_action_schema():
    class Calendar(WalkEnvironment):
        action = make_action_schema({"tool_name": {"type": "string"}})

        def step(self, action):
            return make_error("VALIDATION_ERROR", "Invalid message")

    async with open_remote_episode(Calendar) as (episode, _):
        assert [tool["name"] for tool in episode.tools] == ["take_action"]


async def test_invalid_and_reserved_tool_names_are_renamed():
    class Named(AdditionEnvironment):
        names = ("verify", "math.add", "math_add", "reset")

    async with open_remote_episode(Named) as (episode, server):
        served = [tool["name"] for tool in episode.tools]
        assert served == ["verify_tool", "math_add_tool", "math_add", "reset_tool"]
        for name in served:
            await episode.call(name, {})
        assert tuple(action["tool_name"] for action in server.get_sent_data("step")[1:]) == Named.names


@seeded_settings
@given(st.lists(st.sampled_from([*RESERVED_NAMES, "run_tool", "a.b", "a_b", "x" * 64, "x" * 70]) | st.text("a._é ")))
def test_sanitized_tool_names_are_valid_and_unique(names):
    names = [*names, *RESERVED_NAMES]
    served = make_valid_tool_names(names)
    assert len(set(served) - RESERVED_NAMES) == len(names)
    assert all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in served)


async def test_text_game_gets_replies_and_agent_sees_only_new_text():
    async with open_remote_episode(WordGameEnvironment) as (episode, server):
        assert (episode.tools, episode.messages) == ([], [{"role": "user", "content": "[GAME] Guess my word."}])
        state = await episode.turn("<think>A fruit?</think>plum")
        assert state.messages == [{"role": "user", "content": "[Player] plum\n[GAME] No."}]
        assert (await episode.turn("pear", stop=True)).result.reward == 1
        assert server.get_sent_data("step") == [{"message": "plum"}, {"message": "pear"}]


async def test_truncated_reply_is_not_sent_as_action():
    async with open_remote_episode(WordGameEnvironment) as (episode, server):
        result = (await episode.turn("pear", stop="max_output_tokens")).result
        assert (result.reward, result.mask_sample, result.ending, server.get_sent_data("step")) == (
            0,
            False,
            "agent_stopped",
            [],
        )


async def test_reply_field_chooses_between_replies_and_a_tool():
    async with open_remote_episode(WalkEnvironment, reply_field="move") as (episode, _):
        assert "Each of your replies" in episode.messages[0]["content"]
        assert (await episode.turn("right")).messages[0]["content"] == "position: 1"
    async with open_remote_episode(WordGameEnvironment, reply_field="") as (episode, _):
        assert (await episode.call("take_action", {"message": "pear"})).ends == "episode"
    with pytest.raises(gh.ConfigurationError, match="'mvoe', but the action's fields are move"):
        await play_moves(WalkEnvironment, reply_field="mvoe")


async def test_builtin_tasks_pass_their_seed_to_reset():
    with run_fake_server(WalkEnvironment) as server:
        async with make_host(server, seed=5, size=2, reset='{"start": 1}') as host:
            assert [task["task_id"] for task in await host.tasks()] == ["seed-5", "seed-6"]
            await (await host.open_episode(task_id="seed-6")).close()
    assert server.get_sent_data("reset") == [{"start": 1, "seed": 6}]


async def test_the_fields_of_a_task_file_are_keywords_of_reset(tmp_path):
    (tmp_path / "tasks.csv").write_text("id,seed,level,prompt\na,7,hard,Go.\nb,,easy,Go.\n")
    with run_fake_server(WalkEnvironment) as server:
        async with make_host(server, tasks=tmp_path / "tasks.csv", reset={"level": "none"}) as host:
            for choice in ({"task_id": "a"}, {"task_id": "b"}, {"task": {"task_id": "c", "reset": {"task_id": "x"}}}):
                await (await host.open_episode(**choice)).close()
    assert server.get_sent_data("reset") == [
        {"seed": 7, "level": "hard"},
        {"level": "easy"},
        {"level": "none", "task_id": "x"},
    ]


@pytest.mark.parametrize(
    ("options", "opening"),
    [
        ({"prompt": r"Say \boxed{answer}."}, ["Say \\boxed{answer}.\n\nposition: 0"]),
        ({"prompt": "{description} <{observation}>"}, ["Walk to position 2. <position: 0>"]),
        ({"prompt": "From {observation.position} to {observation.info.goal}."}, ["From 0 to 2."]),
        ({"prompt": "Not this.", "task": {"prompt": "This."}}, ["This.\n\nposition: 0"]),
        ({"task": {"messages": [{"role": "system", "content": "Be quick."}]}}, ["Be quick.", "position: 0"]),
        ({"prompt": "{observation}", "show": "info.goal, reward"}, ["info.goal: 2\nreward: 0.5"]),
        ({"prompt": "{observation}", "show": ["correct_answer"]}, ["right"]),
        ({"prompt": "{observation}", "hide": "position,metadata.goal"}, [""]),
    ],
)
async def test_settings_choose_the_prompt_and_the_fields(options, opening):
    async with open_remote_episode(WalkEnvironment, **options) as (episode, _):
        assert [message["content"] for message in episode.messages] == opening


@pytest.mark.parametrize("options", [{"hide": "positon"}, {"show": "positon"}, {"prompt": "{observation.positon}"}])
async def test_unknown_field_name_is_reported_with_valid_names(options):
    with pytest.raises(gh.EpisodeError, match=r"positon.*position"):
        await play_moves(WalkEnvironment, **options)


async def test_chat_messages_keep_their_roles():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi."}]
    async with open_remote_episode(
        make_environment_with_observation({"prompt": "Be brief.\n\nHi.", "messages": messages, "turn": 1})
    ) as (episode, _):
        assert episode.messages == [*messages, {"role": "user", "content": "turn: 1"}]


def test_answers_and_long_arrays_of_numbers_are_left_out():
    renderer = ObservationRenderer([], ["board.mines"])
    board = {"rows": ["ab"], "secret_word": "pear", "mines": [1]}
    fields = renderer.select_fields(
        make_observation({"board": board, "dataset_metadata": {"a": 1}, "screen": [[0] * 9999]})["data"]
    )
    assert renderer.render_fields(fields) == ['board: {"rows": ["ab"]}\nscreen: [too many numbers to show]']


async def test_images_reach_the_agent():
    async with open_remote_episode(make_environment_with_observation({"camera": RED_PIXEL, "speed": 3})) as (
        episode,
        _,
    ):
        text, image = episode.messages[0]["content"]
        assert text["text"].endswith("camera: [image 1]\nspeed: 3")
        assert image["image_url"]["url"] == f"data:image/png;base64,{RED_PIXEL}"
    _, (result,) = await play_moves(
        make_scripted_environment(make_observation({"views": [f"data:image/png;base64,{RED_PIXEL}"]})), RIGHT
    )
    assert result.output == ['views: ["[image 1]"]', gh.Image(PNG, "image/png")]
    reply = make_tool_reply("add", "Look.", {"type": "image", "data": RED_PIXEL, "mimeType": "image/png"})
    async with open_remote_episode(make_scripted_environment(reply, base=AdditionEnvironment)) as (episode, _):
        assert (await episode.call("add", {})).output == ["Look.", gh.Image(PNG, "image/png")]


_KEYS = st.sampled_from(["prompt", "messages", "content", "role", "type", "text", "data", "image_url", "metadata"])
_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text("a \n", max_size=3)
    | st.sampled_from([RED_PIXEL, "/9j/x", "image"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=10,
)


@seeded_settings
@given(st.dictionaries(_KEYS, _JSON))
def test_arbitrary_observation_renders_without_base64_in_text(observation):
    renderer = ObservationRenderer([], [])
    parts = renderer.render_fields(renderer.select_fields({"observation": observation})) + render_tool_output(
        observation
    )
    assert all(isinstance(part, gh.Image) or RED_PIXEL not in part for part in parts)


@pytest.mark.parametrize(
    ("moves", "options", "reward", "ending"),
    [
        ([RIGHT, RIGHT], {}, 1, "done"),
        ([RIGHT, RIGHT], {"reward": "sum", "unfinished_reward": -9}, 0.75, "done"),
        ([RIGHT, RIGHT], {"max_steps": 2}, 1, "done"),
        ([], {"unfinished_reward": None}, 0, "agent_stopped"),
        ([], {"unfinished_reward": None, "lowest_reward": -1}, -1, "agent_stopped"),
        ([LEFT], {"unfinished_reward": -9}, -9, "agent_stopped"),
        ([LEFT] * 3, {"max_steps": 2, "reward": "sum", "unfinished_reward": -9}, -9, "step_limit"),
    ],
)
async def test_reward_and_ending_follow_reward_settings(moves, options, reward, ending):
    result = (await play_moves(WalkEnvironment, *moves, **options))[0].result
    assert (result.reward, result.ending, result.mask_sample) == (reward, ending, False)


@pytest.mark.parametrize(
    ("rewards", "last", "total"), [([True, True, None], 1, 2), ([0.5, None, False], 0, 0.5), ([None] * 3, 0, 0)]
)
async def test_boolean_and_null_rewards_are_aggregated(rewards, last, total):
    environment = make_scripted_environment(
        *(make_observation(None, reward, index == 2) for index, reward in enumerate(rewards))
    )
    for rule, expected in (("last", last), ("sum", total)):
        result = (await play_moves(environment, *[LEFT] * 3, reward=rule))[0].result
        assert (result.reward, result.mask_sample, result.step_rewards) == (expected, False, rewards)


async def test_endless_text_game_stops_at_max_steps():
    async with open_remote_episode(WordGameEnvironment, max_steps=2) as (episode, _):
        await episode.turn("plum")
        result = (await episode.turn("fig")).result
        assert (result.reward, result.ending, result.steps) == (0, "step_limit", 2)


@pytest.mark.parametrize(("unfinished", "lowest"), [(None, 0.5), (0, 0), (-1, -1), (2, 0.5)])
def test_lowest_reward_is_at_most_unfinished_reward(unfinished, lowest):
    environment = RemoteEnvironment.__new__(RemoteEnvironment)
    environment.settings = RemoteSettings(url="127.0.0.1", lowest_reward=0.5, unfinished_reward=unfinished)
    assert environment.lowest_reward == lowest
