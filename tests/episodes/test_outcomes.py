"""`Outcome` behaves the same for a small record and for a streamed one."""

import json

import pytest

from gym_host import Host, episode_tool
from gym_host.episodes.large_json import snapshot_items
from gym_host.episodes.outcomes import Outcome
from gym_host.models.items import function_call
from helpers.environments import define_tool_environment

ITEMS = [{"type": "message", "content": "é" * 70_000}, {"type": "other", "values": [1.5, None, {}]}]
RESULT = {"reward": 1, "response": {"output": ITEMS}, "tags": ["a", 2]}


@pytest.fixture(params=["small", "streamed"])
def outcome(request):
    if request.param == "small":
        return Outcome.from_result(RESULT)
    items = snapshot_items(ITEMS)
    return Outcome.from_result({**RESULT, "response": {"output": items}}, items.size)


def test_to_dict_returns_a_deep_copy_that_equals_the_json(outcome):
    outcome.to_dict()["result"]["response"]["output"][1]["values"].clear()
    expected = {"result": RESULT, "failure": None, "cause": None, "partial": None}
    assert outcome.to_dict() == json.loads(b"".join(outcome.iter_json())) == expected


@pytest.mark.parametrize("envelope", [{}, {"id": "null}"}])
def test_document_contains_the_result_and_the_other_fields(outcome, envelope):
    document = outcome.to_document({"result": outcome.result, **envelope})
    line = b"".join(document.iter_json(suffix=b"\n"))
    assert line.endswith(b"}\n")
    assert json.loads(line) == document.to_dict() == {"result": RESULT, **envelope}


def test_mapped_record_is_encoded_again(outcome):
    redacted = outcome.materialize().map_record(lambda value: json.loads(json.dumps(value).replace("other", "x")))
    assert b"other" not in b"".join(redacted.iter_json())
    assert redacted.to_dict()["result"]["response"]["output"][1]["type"] == "x"


@pytest.mark.parametrize("length", [10, 2**19])
async def test_caller_cannot_modify_the_retained_result(length):
    class Tools:
        @episode_tool
        async def read(self) -> dict:
            """Read a page."""
            return {"lines": ["x" * length]}

    async with Host([define_tool_environment(Tools)]) as host:
        episode = await host.open_episode()
        await episode.turn([function_call("read", "{}") for _ in range(3)])
        result = (await episode.turn("Done.")).result
        expected = result.model_dump()
        result.tool_calls[0]["output"]["lines"].clear()
        result.response["output"][0].clear()
        result.responses_create_params["input"].clear()
        assert (await episode.refresh()).result.model_dump() == expected
