"""`Turn.answer` excludes the model's thinking."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import EpisodeState, Grade, Host, ModelClient, ModelSettings, ModelUser, Task, Turn, converse
from gym_host.testing import ScriptedModel
from helpers.environments import define_environment
from helpers.servers import http_host


def extract_answer(text):
    return Turn(text, [], [], False).answer


@pytest.mark.parametrize(
    "text",
    [
        "<think>Oslo or Bergen?</think>Bergen",
        "\n<think>\nOslo?\n</think>\n\nBergen",
        "Oslo or Bergen?\n</think>\n\nBergen",
        "<think>Oslo?</think><think>No, not Oslo.</think> Bergen",
        "<think>Oslo? I end with </think> soon. Oslo?</think>Bergen",
        "<think>Oslo?</think>Bergen\n<think>Or Oslo after all",
        "<think>Oslo?</think>Bergen <think> or Oslo",
        "Bergen <think>Or Oslo?",
        "<thinking>Oslo?</thinking>Bergen",
        "<thought>Oslo?</thought>Bergen",
        "<seed:think>Oslo?</seed:think>Bergen",
        "[THINK]Oslo?[/THINK]Bergen",
        "◁think▷Oslo?◁/think▷Bergen",
        "<|channel>thought\nOslo?<channel|>Bergen",
        "<|START_THINKING|>Oslo?<|END_THINKING|><|START_RESPONSE|>Bergen<|END_RESPONSE|>",
        "<|channel|>analysis<|message|>Oslo?<|end|><|start|>assistant<|channel|>final<|message|>Bergen<|return|>",
        "analysisOslo?assistantfinalBergen",
    ],
)
def test_answer_excludes_thinking(text):
    assert extract_answer(text) == "Bergen"


@pytest.mark.parametrize("text", ["<think>Oslo or", "  <think>", "<think>Oslo</think>", "[THINK]Oslo"])
def test_answer_is_empty_when_there_is_only_thinking(text):
    assert extract_answer(text) == ""


@pytest.mark.parametrize("text", [" Bergen\n", "Models write a <think> tag first.", "<answer>Bergen</answer>", ""])
def test_text_without_thinking_is_unchanged(text):
    assert extract_answer(text) == text


PLAIN = st.text(st.characters(exclude_characters="<[◁"))


@given(PLAIN, PLAIN, st.sampled_from(["<think>", ""]))
def test_answer_is_extracted_after_arbitrary_thinking(thinking, answer, opening):
    assert extract_answer(f"{opening}{thinking}</think>{answer}") == answer.strip()


async def run_two_turns(self, request, cleanup):
    agent = await self.seed_agent(request, None, cleanup)
    first, _ = await agent.respond(), await agent.respond("Sure?")
    return Grade(reward=0, text=first.text, answer=first.answer)


BERGEN = {"type": "text", "text": "Bergen"}


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"content": "<think>Oslo?</think>Bergen"}, "<think>Oslo?</think>Bergen"),
        ({"content": "Bergen", "reasoning_content": "Oslo?"}, "Bergen"),
        ({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Oslo?"}]}, BERGEN]}, "Bergen"),
        ({"content": [{"type": "thinking", "thinking": "Oslo?", "signature": "s"}, BERGEN]}, "Bergen"),
        ({"content": [{"type": "reasoning", "text": "Oslo?"}, BERGEN]}, "Oslo?Bergen"),
        ({"content": [BERGEN, {"type": "image_url", "image_url": {"url": "data:,Oslo?"}}]}, "Bergen"),
    ],
)
async def test_text_rollout_and_history_keep_thinking(message, text):
    reply = ScriptedModel.http(200, {"choices": [{"message": message, "finish_reason": "stop"}]})
    async with (
        ScriptedModel([reply, "Yes."]) as model,
        http_host(define_environment(run_two_turns), model_url=model.url, model_api="chat") as http,
    ):
        result = (await http.post("/run", json={"task_id": "t"})).json()
    assert (result["answer"], result["text"]) == ("Bergen", text)
    assert "Oslo?" in json.dumps(result["response"]["output"][0])
    assert model.requests[1]["messages"][1] == {"role": "assistant", **message}


def test_chat_conversion_keeps_refusals_and_tool_images():
    def to_chat(items):
        return EpisodeState(status="waiting", input=items).messages

    refusal = {"type": "refusal", "refusal": "No."}
    assert to_chat([{"type": "message", "role": "assistant", "content": [refusal]}])[0]["content"] == [refusal]
    image = {"type": "image_url", "image_url": {"url": "data:,x", "detail": "auto"}}
    tool_message = {"role": "tool", "tool_call_id": "c", "content": [BERGEN, image]}
    items = Task(messages=[tool_message]).opening_input()
    assert Turn("", items, [], stopped=False).messages == [tool_message]
    assert to_chat(items)[1]["content"][1:] == [image]  # where a model takes it


async def test_agent_and_simulated_user_do_not_receive_each_others_thinking():
    async with (
        ScriptedModel(["<think>Not [END] yet; my secret is 7.</think>More.", "[END]"]) as model,
        ModelClient(ModelSettings(url=model.url)) as client,
    ):

        async def run(self, request, cleanup):
            await converse(await self.seed_agent(request, None, cleanup), ModelUser(client, "Ask."), max_turns=5)
            return Grade(reward=0)

        async with Host([define_environment(run)]) as host:
            state = await (await host.open_episode()).turn("<think>Oslo?</think>Bergen")
    assert state.messages == [{"role": "user", "content": "More."}]
    assert model.requests[0]["messages"][-1]["content"] == "Bergen"
