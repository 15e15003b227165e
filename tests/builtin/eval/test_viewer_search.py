"""The viewer's search in the text of transcripts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host_eval.viewer import index
from gym_host_eval.viewer.search import TextSearch
from helpers.viewer_files import (
    encode_rollouts,
    make_call_items,
    make_program_rollout,
    make_rollout_with_output,
    open_viewer,
    write_rollouts,
)


def make_answer_rollout(text, **fields):
    return make_rollout_with_output({"role": "assistant", "content": text}, **fields)


def find_snippet(text, rollout, *, ensure_ascii=True):
    search, line = TextSearch(text), json.dumps(rollout, ensure_ascii=ensure_ascii).encode()
    if search.may_match(line):
        search.scan_line(0, line)
    return search.snippets.get(0)


async def finish_search(get, text, **query):
    while (page := await get("rollouts", text=text, **query))["search"]["scanned"] < page["search"]["total"]:
        pass
    return [row["task_id"] for row in page["rows"]]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\x1b"), min_size=1), st.booleans())
def test_any_text_is_found_in_a_message_and_in_nested_json(text, ensure_ascii):
    wrapped = json.dumps({"output": f"a {text} b"}, ensure_ascii=ensure_ascii)
    for rollout in (make_answer_rollout(text), make_program_rollout(*make_call_items("bash", {}, wrapped))):
        assert find_snippet(text, rollout, ensure_ascii=ensure_ascii) is not None


@pytest.mark.parametrize(
    ("text", "output"),
    [
        ("CAT /tests", "cat /Tests/test.sh"),
        ("привет", "ПРИВЕТ"),
        ("<module>", '{"output": "in \\u003cmodule\\u003e"}'),
        ("FAILED test_sum", "\x1b[31mFAILED\x1b[0m test_\x1b[1msum"),
        ("a.*b", "a.*b"),
    ],
)
def test_text_is_matched_as_the_page_shows_it(text, output):
    assert text.lower() in find_snippet(text, make_program_rollout(*make_call_items("bash", {}, output))).lower()


@pytest.mark.parametrize("text", ["assistant", "reward", "secret answer", "a.*r", "scripted"])
def test_metadata_and_the_task_row_are_not_searched(text):
    assert find_snippet(text, make_answer_rollout("An answer.", task={"solution": "secret answer"})) is None


async def test_search_combines_with_filters_and_covers_appended_rollouts(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_SEARCH_BLOCK_BYTES", 3000)
    rollouts = [make_answer_rollout("hard-code" if number % 4 == 0 else "Solved.") for number in range(13)]
    rollouts = [rollout | {"task_id": str(number), "reward": number} for number, rollout in enumerate(rollouts)]
    path = write_rollouts(tmp_path / "out", *rollouts[:-1])
    async with open_viewer(path) as get:
        assert await finish_search(get, "hard-code") == ["0", "4", "8"]
        with path.open("ab") as file:
            file.write(encode_rollouts(rollouts[-1]))
        await get("overview")
        assert await finish_search(get, "hard-code", min_reward=5, sort="reward", descending=True) == ["12", "8"]


async def test_search_in_a_rewritten_file_asks_for_a_refresh(tmp_path):
    path = write_rollouts(tmp_path / "out", make_answer_rollout("before"))
    async with open_viewer(path) as get:
        write_rollouts(path, make_answer_rollout("after!"))
        assert "refresh" in (await get("rollouts", text="after"))["detail"]
        await get("overview")
        assert await finish_search(get, "after") == ["t"]
