"""Images in a tool's output, over every protocol and through the rollout."""

import base64
import json
import pickle
import shlex
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from types import MethodType, SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import Client, Grade, Host, Image, TaskToolset, ToolResult, episode_tool
from gym_host.models.chat import to_chat, to_chat_input, to_items
from gym_host.testing import ScriptedModel, check_plugin, serve
from gym_host.tools.records import build_tool_response
from gym_host.tools.specs import to_output_content
from gym_host.trl import environment_factory, episode_reward
from helpers.environments import define_environment, define_tool_environment
from helpers.image_plugin import (
    IMAGE_PLUGIN_PATH,
    OUTPUTS,
    PARTS,
    PARTS_JSON,
    PHOTO,
    PHOTO_PART,
    PNG,
    URL,
    ImageEnvironment,
    ImageTools,
)
from helpers.servers import http_host, open_episode, submit_turn
from helpers.session_helpers import (
    get_base_url,
    get_cookie_header,
    make_json_response,
    serve_agent,
    serve_host,
    serve_stub,
)

CALLS = [ScriptedModel.call(name) for name in OUTPUTS]
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}
CHAT_STEP = [
    ("tool", "[image 1: see the next user message]"),
    ("tool", "Before.\n[image 2: see the next user message]\nAfter."),
    ("tool", PARTS_JSON),
    (
        "user",
        [
            {"type": "text", "text": "[image 1 of the tool results]"},
            CHAT_IMAGE,
            {"type": "text", "text": "[image 2 of the tool results]"},
            CHAT_IMAGE,
        ],
    ),
]
AS_TEXT = "Before.\n[image/png, not shown]\nAfter."


def get_outputs(items):
    return [item["output"] for item in items if item.get("type") == "function_call_output"]


def said(messages):
    return [(message["role"], message["content"]) for message in messages]


def assert_recorded(result):
    assert result["reward"] == 1, "the grader reads Image objects"
    assert get_outputs(result["response"]["output"]) == [[PHOTO_PART], PARTS, PARTS_JSON]
    calls = [(call["output"], call.get("has_images")) for call in result["tool_calls"]]
    assert calls == [([PHOTO_PART], True), (PARTS, True), (PARTS, None)]


@pytest.mark.parametrize(
    ("data", "media_type", "words"),
    [
        ("photo.png", "image/png", "bytes of an image file, not str"),
        (Path("photo.png"), "image/png", "read the file"),
        (b"", "image/png", "empty"),
        (base64.b64encode(PNG), "image/png", "not base64"),
        (PNG, "png", "such as 'image/png', not 'png'"),
        (PNG, None, "not None"),
        (PNG, "image/png;base64,", "such as"),
        (b"\xff\xd8\xff\xe0", "image/jpg", "must be 'image/jpeg'"),
    ],
)
def test_invalid_image_error_names_the_fix(data, media_type, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Image(data, media_type)


def test_images_compare_by_value():
    buffer = bytearray(PNG)
    image = Image(buffer, "IMAGE/PNG")
    buffer.clear()
    assert {image, PHOTO, pickle.loads(pickle.dumps(image))} == {PHOTO}
    assert repr(image) == f"Image(<{len(PNG)} bytes>, 'image/png')"
    assert ToolResult(OUTPUTS["album"]).text == AS_TEXT


images = st.builds(Image, st.binary().map(b"\0".__add__), st.sampled_from(["image/png", "image/svg+xml"]))
pieces = st.lists(images | st.text(), min_size=1, max_size=4)


@given(st.lists(images | pieces | st.sampled_from([PARTS, PHOTO_PART, [], None, URL]), max_size=4))
def test_conversions_preserve_exactly_the_images(step):
    items, urls = [], []
    for output in step:
        answer = build_tool_response(ToolResult(output))
        assert answer.result().output == output
        assert answer.content == to_output_content(ToolResult(output))
        items.append({"type": "function_call_output", "call_id": "c", "output": answer.content})
        found = [item for item in (output if isinstance(output, list) else [output]) if isinstance(item, Image)]
        urls += [f"data:{item.media_type};base64,{base64.b64encode(item.data).decode()}" for item in found]
    assert to_items(to_chat(items), "user") == items
    messages = to_chat_input(items)
    assert [(item["role"], type(item["content"])) for item in messages] == [("tool", str)] * len(step) + [
        ("user", list)
    ] * bool(urls)
    assert [part["image_url"]["url"] for item in messages[len(step) :] for part in item["content"][1::2]] == urls
    later = [{"type": "function_call", "call_id": "c", "name": "again", "arguments": "{}"}, *items]
    assert to_chat_input(items + later) == messages + to_chat_input(later), "a conversation only ever grows"


@pytest.mark.parametrize(("api", "is_remote"), [("responses", False), ("chat", False), ("responses", True)])
async def test_simple_agent_sends_images_to_its_model(api, is_remote):
    async with ScriptedModel([CALLS, "Done."]) as model, AsyncExitStack() as stack:
        options = {"model_url": model.url, "model_api": api}
        if is_remote:
            options = {
                "agent": "remote",
                "agent_url": get_base_url(await stack.enter_async_context(serve_agent(**options))),
            }
        async with serve_host(ImageEnvironment, **options) as http:
            assert_recorded((await http.post("/run", json={"task_id": "t"})).json())
    if api == "chat":
        assert said(model.requests[1]["messages"][2:]) == CHAT_STEP
    else:
        assert get_outputs(model.requests[1]["input"]) == [[PHOTO_PART], PARTS, PARTS_JSON]


async def test_host_and_client_return_the_same_images():
    async with Host([ImageEnvironment]) as here, serve([ImageEnvironment]) as url, Client(url) as there:
        for connection in (here, there):
            episode = await connection.open_episode()
            for name, output in OUTPUTS.items():
                assert await episode.call(name, idempotency_key=name) == ToolResult(output)
                assert await episode.call(name, idempotency_key=name) == ToolResult(output)
            assert await episode.call("last") == ToolResult([PHOTO], is_error=True, ends="turn")
            episode = await connection.open_episode()
            state = await episode.turn(CALLS)
            assert (get_outputs(state.input), said(state.messages)) == ([[PHOTO_PART], PARTS, PARTS_JSON], CHAT_STEP)
            assert_recorded((await episode.turn("Done.")).result.model_dump())


async def test_http_header_distinguishes_images_from_json():
    async with http_host(ImageEnvironment) as http:
        _, token = await open_episode(http)
        answers = [await http.post(f"/{name}", headers=token) for name in OUTPUTS]
        found = [(answer.json(), answer.headers.get("X-Tool-Output")) for answer in answers]
        assert found == [([PHOTO_PART], "image"), (PARTS, "parts"), (PARTS, None)]
        assert (await http.post("/album", headers={**token, "X-Tool-Images": "false"})).text == AS_TEXT


@pytest.mark.parametrize(
    ("output", "words"), [({"photo": PHOTO}, "flat list"), ([[PHOTO]], "flat list"), ([PHOTO, 3], "item 1 is int")]
)
async def test_image_outside_a_flat_list_with_text_is_an_error(output, words):
    class Tools:
        @episode_tool
        async def look(self):
            return output

    async with Host([define_tool_environment(Tools)]) as here:
        result = await (await here.open_episode()).call("look")
    assert result.is_error and words in result.text


async def test_a_callers_own_tool_message_keeps_its_image():
    call = {"id": "c", "type": "function", "function": {"name": "own", "arguments": "{}"}}
    step = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": [CHAT_IMAGE]}]
    async with http_host(ImageEnvironment) as http:
        state, _ = await open_episode(http)
        assert get_outputs((await submit_turn(http, state, step))["result"]["response"]["output"]) == [[PHOTO_PART]]


async def test_large_record_keeps_images():
    large = Image(PNG + bytes(range(256)) * 4096, "image/png")

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, TaskToolset([{"name": "look"}], lambda *_: ["é", large]), cleanup)
        await (await self.seed_agent(request, served, cleanup)).respond()
        return Grade(reward=served.calls[0].output == ["é", large])

    async with Host([define_environment(run)]) as here, serve([define_environment(run)]) as url, Client(url) as there:
        for connection in (here, there):
            episode = await connection.open_episode()
            (parts,) = get_outputs((await episode.turn(ScriptedModel.call("look"))).input)
            result = (await episode.turn("Done.")).result
            assert base64.b64decode(parts[1]["image_url"].partition(",")[2]) == large.data
            assert result.reward == 1 and get_outputs(result.response["output"]) == [parts] == [
                result.tool_calls[0]["output"]
            ]


async def test_nemo_gyms_agents_get_no_base64_as_text():
    async with serve_host(ImageEnvironment) as http:
        session = get_cookie_header(await http.post("/seed_session", json={"prompt": "Go."}))
        assert (await http.post("/album", headers=session)).text == AS_TEXT
        assert (await http.post("/album", headers={**session, "X-Tool-Images": "true"})).json() == PARTS

    def agent(path, body):
        return {"output": []} if path.endswith("/responses") else body

    async with serve_stub(agent) as (url, seen), serve_host(ImageEnvironment, agent="remote", agent_url=url) as http:
        await http.post("/run", json={"task_id": "t"})
    assert seen[0].body["tool_accesses"][0]["headers"]["X-Tool-Images"] == "false"


async def test_another_servers_header_without_images_changes_nothing():
    bodies = [[], {"a": 1}, [{"type": "input_image", "image_url": "b.png"}]]
    calls = [ScriptedModel.call("photo", {"body": body}) for body in bodies]

    def resources(path, request):
        if path != "/photo":
            return make_json_response({**request, "reward": 1}, cookie="session=1")
        reply = make_json_response(request["body"])
        reply.headers["X-Tool-Output"] = "image"
        return reply

    async with (
        serve_stub(resources) as (url, _),
        ScriptedModel([calls, "Done."]) as model,
        serve_host("single_agent_turn", settings={"resources_url": url}, model_url=model.url) as http,
    ):
        result = (await http.post("/run", json={"prompt": "Go."})).json()
    assert [json.loads(output) for output in get_outputs(result["response"]["output"])] == bodies


def run_replay(command, *arguments):
    done = command("replay", "out.jsonl", *arguments, "--json")
    return [found["place"] for entry in done.json["rollouts"] for found in entry["differences"]]


def test_replay_sees_whether_an_image_changed(command, tmp_path):
    assert command("eval", "--plugin", IMAGE_PLUGIN_PATH, "--agent", "reference", "-o", "out.jsonl").status == 0
    rollout = json.loads((tmp_path / "out.jsonl").read_text())
    assert_recorded(rollout)
    assert rollout["format_version"] == 1 and run_replay(command, "--plugin", IMAGE_PLUGIN_PATH) == []
    first, second, third = rollout["tool_calls"]
    first["output"][0]["image_url"] += "AAAA"
    third["has_images"] = second.pop("has_images")
    (tmp_path / "out.jsonl").write_text(json.dumps(rollout) + "\n")
    assert run_replay(command, "--plugin", IMAGE_PLUGIN_PATH) == [
        "call 1 (photo)",
        "call 2 (album)",
        "call 3 (lookalike)",
    ]


def test_another_hosts_images_are_played_and_replayed(command, tmp_path, gym_serve, gym_model):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Go."}\n')
    plugin = ("--plugin", "single_agent_turn", "--set", f"resources_url={gym_serve([ImageEnvironment])}")
    command(
        "eval", *plugin, "--tasks", "tasks.jsonl", "--model-url", gym_model([CALLS, "Done."]).url, "-o", "out.jsonl"
    )
    rollout = json.loads((tmp_path / "out.jsonl").read_text())
    assert rollout["reward"] == 1 and get_outputs(rollout["response"]["output"]) == [[PHOTO_PART], PARTS, PARTS_JSON]
    assert run_replay(command, *plugin) == []
    get_outputs(rollout["response"]["output"])[0][0]["image_url"] += "AAAA"
    (tmp_path / "out.jsonl").write_text(json.dumps(rollout) + "\n")
    assert run_replay(command, *plugin) == ["call 1 (photo)"]


def test_environment_with_images_passes_the_checks():
    check_plugin([ImageEnvironment])


async def test_command_agent_history_has_image_placeholders():
    call = (
        "import os, urllib.request as r; e = os.environ; r.build_opener(r.ProxyHandler({})).open("
        "r.Request(e['GYM_HOST_TOOLS_URL'] + '/album', b'{}', {'Authorization': 'Bearer ' + e['GYM_HOST_TOKEN']}))"
    )
    play = f'[ $GYM_HOST_TURN = 2 ] || {shlex.join([sys.executable, "-S", "-c", call])}; cat "$GYM_HOST_HISTORY"'
    async with http_host(define_tool_environment(ImageTools, turns=2), agent="command", agent_command=play) as http:
        items = (await http.post("/run", json={"task_id": "t"})).json()["response"]["output"]
    assert get_outputs(items) == [PARTS]
    assert "[tool result]\nBefore.\n[image]\nAfter." in items[-1]["content"][0]["text"]


@pytest.mark.parametrize("has_pillow", [True, False])
async def test_trl_gets_pillow_images_or_text_placeholders(has_pillow, monkeypatch, caplog):
    if has_pillow:
        pytest.importorskip("PIL")
    else:
        monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with environment_factory([ImageEnvironment]) as factory:
        instance = factory()
        instance.reset(**factory.rows()[0])
        _, album, lookalike = [await getattr(instance, name)() for name in OUTPUTS]
        assert await episode_reward(completions=[[]], environments=[instance]) == [1]
    assert lookalike == PARTS_JSON
    if has_pillow:
        assert [block["type"] for block in album] == ["text", "image", "text"]
        assert (album[0]["text"], album[1]["image"].getpixel((0, 0))) == ("Before.", (255, 0, 0))
    else:
        assert album == AS_TEXT and "Pillow is not installed" in caplog.text


@pytest.mark.parametrize("is_vision_model", [True, False])
async def test_trl_text_model_is_not_rewarded_for_dropped_images_and_then_gets_placeholders(is_vision_model):
    trainer = SimpleNamespace(_is_vlm=is_vision_model, reward_funcs=[episode_reward])
    batches = []
    with environment_factory([ImageEnvironment]) as factory:
        for _ in range(2):
            instance = factory()
            instance.reset(**factory.rows()[0])
            _, album, _ = [await getattr(instance, name)() for name in OUTPUTS]
            log_metric = MethodType(print, trainer)
            (reward,) = await episode_reward(completions=[[]], environments=[instance], log_metric=log_metric)
            batches.append((album == AS_TEXT, reward))
    assert batches == ([(False, 1), (False, 1)] if is_vision_model else [(False, None), (True, 1)])


async def test_trl_async_trainer_gets_text_placeholders():
    with environment_factory([ImageEnvironment]) as factory, pickle.loads(pickle.dumps(factory)) as async_factory:
        instance = async_factory()
        instance.reset(**factory.rows()[0])
        assert await instance.album() == AS_TEXT
