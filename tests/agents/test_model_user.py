"""`ModelUser`'s stop word, as real models write it."""

from types import SimpleNamespace

import pytest

from gym_host import ModelClient, ModelSettings, ModelUser
from gym_host.agents.stop_word import compile_stop_pattern
from gym_host.testing import ScriptedModel

STOPPING = {
    "[END]": [
        *("[END]", "[end]", "[ End ]", '"[END]"', "**[END]**", r"\[END\]", "<END>", "[/END]", "END", "End.", "`END`"),
        *(
            "Thanks, that is all! [END]",
            "[END] Goodbye.",
            "Thanks!\n\nEnd",
            "Thanks! END",
            "Thanks. (END)",
            "好的[END]",
        ),
    ],
    "###STOP###": ["Bye. ###STOP###", "### stop ###", "STOP", "[STOP]"],
    "DONE": ["DONE", "Thanks, DONE", "done.", "'Done'", "[done]", "好的DONE"],
    "done": ["Done", "Thanks. done", "Thanks. DONE"],
    "TASK_COMPLETE": ["Great, task_complete", r"TASK\_COMPLETE", "Task complete."],
    "👋": ["Bye 👋"],
}
CONTINUING = {
    "[END]": ["Put it at the end.", "End the subscription, please.", "Book the WEEKEND.", "Take the (end) seat"],
    "###STOP###": ["Stop the order.", "Which bus stop?", "Please STOP calling me."],
    "DONE": ["Is it done?", "I am done with that one. Next, the hotel.", "It is ABANDONED."],
    "done": ["Is it done?", "Once that is done, book it."],
    "TASK_COMPLETE": ["Is the task complete?"],
}


@pytest.mark.parametrize(("stop", "reply"), [(stop, reply) for stop in STOPPING for reply in STOPPING[stop]])
def test_variants_of_the_stop_word_match(stop, reply):
    assert compile_stop_pattern(stop).search(reply)


@pytest.mark.parametrize(("stop", "reply"), [(stop, reply) for stop in CONTINUING for reply in CONTINUING[stop]])
def test_stop_word_in_an_ordinary_sentence_does_not_match(stop, reply):
    assert not compile_stop_pattern(stop).search(reply)


async def test_custom_stop_word_is_in_the_prompt_and_not_in_sampling():
    async with (
        ScriptedModel(["Is [END] a keyword?", "Thanks! {done}"]) as model,
        ModelClient(ModelSettings(url=model.url)) as client,
    ):
        user, turn = ModelUser(client, "Curious.", stop="{DONE}"), SimpleNamespace(answer="Hello.")
        assert [await user.reply(turn), await user.reply(turn)] == ["Is [END] a keyword?", None]
    prompt = model.requests[0]["messages"][0]["content"]
    assert "{DONE}" in prompt and "[END]" not in prompt and "stop" not in model.requests[0]


@pytest.mark.parametrize("stop", ["", " ", None, ["\n"]])
def test_an_invalid_stop_word_is_refused(stop):
    with pytest.raises(ValueError, match="stop must be"):
        ModelUser(None, "Curious.", stop=stop)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (["Yes, book it. [END]", "Yes."], ["Yes, book it.", None]),
        (["Ja, bitte buchen.\n<END>", "<think>No?</think>**yes**"], ["Ja, bitte buchen.", None]),
        (["Danke, tschüss! [END]", "no"], [None]),
        (["Lovely. [END]", ScriptedModel.http(400, "refused")], [None]),
        (["Thank you so much, that's all! [END]"], [None]),
        (["**[END]**"], [None]),
    ],
)
async def test_text_beside_the_stop_word_is_delivered_only_if_it_requires_action(script, expected):
    async with ScriptedModel(script) as model, ModelClient(ModelSettings(url=model.url)) as client:
        user, turn = ModelUser(client, "A traveller."), SimpleNamespace(answer="Shall I book it?")
        assert [await user.reply(turn) for _ in expected] == expected
    assert len(model.requests) == len(script)
