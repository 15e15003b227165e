"""`gym-host export`: which rollouts it takes, and how it treats the file that it writes."""

import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from gym_host import ConfigurationError
from gym_host.testing import ScriptedModel
from gym_host_eval.export.files import export_files
from gym_host_eval.export.sft import SftFormat
from gym_host_eval.rollouts.writer import open_locked

VERSION_1 = Path(__file__).parent / "fixtures" / "version_1.jsonl"
CONTENT = VERSION_1.read_bytes()
RIGHT = json.loads(CONTENT.splitlines()[0])


def call(number, name, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def directory():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_run_is_exported(command, quiz, background, rows, api):
    model = background(ScriptedModel([["Adding.", ScriptedModel.call("add", {"amount": 1})], "Done, café.", "Still."]))
    task = {"task_id": "a", "turns": 2, "responses_create_params": {"instructions": "Be brief.", "input": "Go."}}
    command("eval", *quiz(task), "--model", "m", "--model-url", model.url, "--model-api", api, "-o", "run.jsonl")
    done = command("export", "run.jsonl", "--format", "sft", "-o", "new/out.jsonl")
    assert (done.status, done.out) == (0, "")
    assert done.err.startswith("gym-host: wrote 1 rollout to new/out.jsonl, and left out none.\n")
    [line] = rows("new/out.jsonl")
    assert list(line) == ["messages", "tools"]
    assert line["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "Adding.", "tool_calls": [call(1, "add", {"amount": 1})]},
        {"role": "tool", "content": "1", "tool_call_id": "call00001"},
        {"role": "assistant", "content": "Done, café."},
        {"role": "user", "content": "Again."},
        {"role": "assistant", "content": "Still."},
    ]
    submit = {"name": "submit", "description": "Hand the pile in.", "parameters": {"type": "object", "properties": {}}}
    assert line["tools"][1] == {"type": "function", "function": submit}
    if api == "chat":
        assert line["tools"] == model.requests[0]["tools"]
    assert Path("new/out.jsonl").stat().st_mode == Path("run.jsonl").stat().st_mode


def test_skipped_rollouts_are_counted_by_reason(command, rows):
    done = command("export", VERSION_1, "-o", "out.jsonl", "--min-reward", "1")
    assert done.err.splitlines() == [
        "gym-host: wrote 1 rollout to out.jsonl, and left out 3: 1 below --min-reward, 1 masked, 1 failed.",
        "gym-host: 1 rollout had calls, whose arguments are objects, as chat templates take them; "
        "OpenAI needs --arguments text.",
        "gym-host: 1 rollout had malformed or unanswered calls, which were removed.",
    ]
    assert rows()[0]["messages"][1]["tool_calls"] == [call(1, "add", {"amount": 1})]
    assert "wrote 2 rollouts" in command("export", VERSION_1, "-o", "out.jsonl", "--arguments", "text").err
    assert json.loads(rows()[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {"amount": 1}


def test_runs_are_pooled_and_no_rollout_is_written_twice(command, quiz, rows):
    for name, step in [("a", 1), ("again", 1), ("other", 2)]:
        command("eval", *quiz("one", "two"), "--agent", "reference", "--set", f"step={step}", "-o", name)
    command("replay", "a", *quiz("one", "two"), "--set", "grader=strict", "-o", "regraded")
    Path("packed").write_bytes(gzip.compress(Path("a").read_bytes() + Path("other").read_bytes()))
    done = command("export", "a", "again", "other", "a", "regraded", "packed", "-o", "out.jsonl")
    assert "wrote 6 rollouts to out.jsonl, and left out 8: 8 repeated." in done.err and len(rows()) == 6
    done = command("export", "regraded", "a", "-o", "out.jsonl", "--min-reward", "1")
    assert "(2 below --min-reward, 2 repeated)" in done.err


def test_a_name_that_ends_in_gz_is_gzipped(command):
    for name in ("out.jsonl", "out.jsonl.gz", "out.jsonl.gz"):
        assert command("export", VERSION_1, "-o", name).status == 0
    assert gzip.decompress(Path("out.jsonl.gz").read_bytes()) == Path("out.jsonl").read_bytes()


@pytest.mark.parametrize("earlier", [None, b"an earlier export\n"])
@pytest.mark.parametrize(
    ("content", "flags", "expected_message"),
    [
        (CONTENT, ["--min-reward", "2"], "since every rollout is left out (2 below --min-reward, 1 masked, 1 failed)"),
        (b"", [], "since there are no rollouts"),
        (CONTENT + b"total,4\n", [], "in.jsonl, line 5 is not valid JSON"),
        (gzip.compress(CONTENT)[:-5], [], "cut short"),
        (CONTENT, ["absent.jsonl"], "cannot read absent.jsonl"),
        (CONTENT, ["--min-reward", "nan"], "must be a number"),
        (CONTENT, ["--format", "dpo"], "sft"),
    ],
    ids=range(7),
)
def test_error_leaves_the_output_unchanged(command, earlier, content, flags, expected_message):
    Path("in.jsonl").write_bytes(content)
    if earlier:
        Path("out.jsonl").write_bytes(earlier)
    before = directory()
    done = command("export", "in.jsonl", *flags, "-o", "out.jsonl")
    assert done.status == 2 and expected_message in done.err and directory() == before


@pytest.mark.parametrize(
    "content",
    [
        CONTENT,
        gzip.compress(CONTENT),
        b"\xef\xbb\xbf# a note\n" + CONTENT,
        CONTENT[:100],
        json.dumps({**RIGHT, "format_version": 2, "messages": []}, sort_keys=True).encode(),
    ],
    ids=range(5),
)
def test_a_rollouts_file_is_never_replaced(command, content):
    Path("out.jsonl").write_bytes(content)
    done = command("export", VERSION_1, "-o", "out.jsonl")
    assert done.status == 2 and "out.jsonl holds rollouts" in done.err and directory() == {"out.jsonl": content}


def test_output_that_is_an_input_a_directory_or_locked_is_rejected(command):
    Path("empty.jsonl").touch()
    Path("link.jsonl").symlink_to("empty.jsonl")
    assert "a file to export" in command("export", VERSION_1, "empty.jsonl", "-o", "link.jsonl").err
    assert "not a regular file" in command("export", VERSION_1, "-o", ".").err
    with open_locked(Path("empty.jsonl")):
        assert "another gym-host is writing" in command("export", VERSION_1, "-o", "empty.jsonl").err
    assert directory() == {"empty.jsonl": b"", "link.jsonl": b""}


def test_rollouts_that_appear_during_an_export_are_kept(tmp_path):
    output = tmp_path / "out.jsonl"

    def convert(rollout):
        output.write_bytes(CONTENT)
        return SftFormat()(rollout)

    with pytest.raises(ConfigurationError, match="holds rollouts"):
        export_files([VERSION_1], output, convert, None)
    assert output.read_bytes() == CONTENT


def test_earlier_export_is_replaced_regardless_of_its_tools(command, rows):
    Path("out.jsonl").write_text(json.dumps({"messages": [], "tools": [{"format_version": 1}]}))
    assert command("export", VERSION_1, "-o", "out.jsonl").status == 0 and len(rows()) == 2


def test_export_does_not_retain_transcripts_in_memory(tmp_path):
    request = {"input": [{"role": "user", "content": "x" * 50_000}]}
    lines = (json.dumps({**RIGHT, "rollout_index": index, "responses_create_params": request}) for index in range(200))
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    export_files([VERSION_1], tmp_path / "out.jsonl", SftFormat(), None)
    tracemalloc.start()
    try:
        assert export_files([source], tmp_path / "out.jsonl", SftFormat(), None).written == 200
        assert tracemalloc.get_traced_memory()[1] < source.stat().st_size / 5
    finally:
        tracemalloc.stop()
