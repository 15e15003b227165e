"""The rollouts file. `fixtures/version_1.jsonl` was written by gym-host 0.1.0: never write it again."""

import gzip
import io
import json
import shutil
from compression import zstd
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import ConfigurationError, read_rollouts
from gym_host.testing import ScriptedModel
from gym_host_eval.rollouts.reader import read_lines
from gym_host_eval.statistics.summary import Summary

VERSION_1 = Path(__file__).parent / "fixtures" / "version_1.jsonl"
CONTENT = VERSION_1.read_bytes()
ROLLOUTS = [json.loads(line) for line in CONTENT.splitlines()]
FINISHED = next(rollout for rollout in ROLLOUTS if rollout.get("tool_calls"))
FAILED = next(rollout for rollout in ROLLOUTS if "failure" in rollout)
GZIPPED = gzip.compress(CONTENT, mtime=0)
QUIZ = ("--plugin", Path(__file__).with_name("quiz.py"))


def read(data):
    return [line.rollout for line in read_lines(io.BytesIO(data), Path("f")) if line.rollout]


def test_version_1_is_read():
    assert list(read_rollouts(VERSION_1)) == ROLLOUTS
    figures = Summary(read_rollouts(VERSION_1)).report()
    assert [figures[key] for key in ("graded", "masked", "failures", "mean_reward")] == [2, 1, 1, 0.5]
    assert figures["tools"] == {
        "add": {"calls": 3, "errors": 1, "raised": 0, "rejected": 1},
        "submit": {"calls": 1, "errors": 0, "raised": 0, "rejected": 0},
    }


def test_version_1_is_replayed(command):
    report = command("replay", VERSION_1, *QUIZ, "--json").json
    assert (report["replayed"], report["changed"]) == (3, 0)


def test_version_1_is_resumed(command, quiz, background):
    shutil.copy(VERSION_1, "out.jsonl")
    model = background(ScriptedModel(lambda body: "Done."))
    tasks = quiz(*(rollout["task"] for rollout in ROLLOUTS), "new")
    summary = command("eval", *tasks, "--model", "scripted", "--model-url", model.url, "-o", "out.jsonl", "--json").json
    assert (summary["episodes"], len(model.requests)) == (5, 1)
    assert Path("out.jsonl").read_bytes().startswith(CONTENT)


@given(st.integers(0, len(CONTENT)) | st.integers(0, 20) | st.just(CONTENT.index("é".encode()) + 1))
def test_truncated_file_yields_its_complete_lines(length):
    assert read(CONTENT[:length]) == ROLLOUTS[: CONTENT[: length + 1].count(b"\n")]


@given(st.booleans(), st.sampled_from([b"\n", b"\r\n", b" \n\n", b"\r\n\t\r\n"]))
def test_bom_and_line_endings_do_not_change_the_rollouts(has_bom, ending):
    data = b"\xef\xbb\xbf" * has_bom + CONTENT.replace(b"\n", ending)
    lines = list(read_lines(io.BytesIO(data), Path("f")))
    assert [line.rollout for line in lines] == ROLLOUTS
    assert all(data.startswith(line.data, line.offset) for line in lines)


def test_unknown_fields_deep_nesting_and_line_separators_are_accepted():
    rollout = {**FINISHED, "later": json.loads("[" * 300 + "]" * 300), "text": "a\u2028b\x85c"}
    assert read(json.dumps(rollout, ensure_ascii=False).encode()) == [rollout]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (json.dumps({**FINISHED, "format_version": 2}), "format_version is 2, and this gym-host reads 1"),
        (json.dumps({**FINISHED, "reward": float("nan")}), "it holds NaN"),
        (json.dumps({**FINISHED, "reward": None}), "reward: Input should be a valid number"),
        (json.dumps({**FINISHED, "tool_calls": [{}]}), "tool_calls.0.name: Field required"),
        (json.dumps({**FINISHED, "rollout_index": -1}), "rollout_index"),
        (json.dumps(FINISHED) * 2, "is not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[1]", "no format_version"),
        ("total,4", "is not valid JSON"),
        ('{"é": 1}', "is not UTF-8"),
    ],
    ids=range(10),
)
def test_error_names_the_invalid_line(line, expected_message):
    with pytest.raises(ConfigurationError, match=f"^f, line 5 .*{expected_message}"):
        read(CONTENT + line.encode("latin-1") + b"\n")


def encode_lines(*rollouts):
    return "".join(json.dumps(rollout) + "\n" for rollout in rollouts).encode()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("rollouts") / "out.jsonl"


def test_path_may_be_a_string_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(VERSION_1, tmp_path)
    assert list(read_rollouts("~/version_1.jsonl")) == ROLLOUTS
    for path, expected_message in [("~/absent", "cannot read .*absent: No such file"), ("~", "not a regular file")]:
        with pytest.raises(ConfigurationError, match=expected_message):
            next(read_rollouts(path))


def test_rollout_is_yielded_before_later_lines_are_read(file):
    file.write_bytes(encode_lines(FINISHED) + b"total,4\n")
    rollouts = read_rollouts(file)
    assert next(rollouts) == FINISHED
    with pytest.raises(ConfigurationError, match="line 2"):
        next(rollouts)


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), max_size=8),
    st.sampled_from([bytes, gzip.compress, zstd.compress]),
)
def test_only_replaced_failures_are_omitted_and_the_order_is_kept(file, attempts, compress):
    rollouts = [
        {**(FAILED if fails else FINISHED), "task_id": task, "place": index}
        for index, (task, fails) in enumerate(attempts)
    ]
    file.write_bytes(compress(encode_lines(*rollouts)))
    last = {rollout["task_id"]: rollout for rollout in rollouts}
    assert list(read_rollouts(file)) == [each for each in rollouts if "reward" in each or each is last[each["task_id"]]]


def test_rollout_is_yielded_once_from_a_growing_file(file):
    file.write_bytes(encode_lines(FAILED, FINISHED))
    rollouts = read_rollouts(file)
    assert next(rollouts) == FAILED
    with file.open("ab") as growing:
        growing.write(encode_lines({**FINISHED, "task_id": FAILED["task_id"]}))
    assert list(rollouts) == [FINISHED]


def test_truncated_line_logs_one_warning(file, caplog):
    file.write_bytes(encode_lines(FAILED, FINISHED)[:-20])
    assert list(read_rollouts(file)) == [FAILED]
    assert caplog.messages == [f"{file}, line 2 is truncated or damaged, so it is skipped."]


def test_concatenated_gzip_files_are_read_as_one(file):
    file.write_bytes(gzip.compress(encode_lines(FINISHED)) + gzip.compress(encode_lines(FAILED)))
    assert list(read_rollouts(file)) == [FINISHED, FAILED]


@given(st.integers(2, len(GZIPPED) - 1))
def test_truncated_gzip_file_is_rejected(file, length):
    file.write_bytes(GZIPPED[:length])
    with pytest.raises(ConfigurationError, match="is a gzip file that is cut short"):
        list(read_rollouts(file))


@given(st.integers(10, len(GZIPPED) - 1))
def test_a_gzip_file_damaged_anywhere_is_refused(file, index):
    file.write_bytes(GZIPPED[:index] + bytes([GZIPPED[index] ^ 0xFF]) + GZIPPED[index + 1 :])
    with pytest.raises(ConfigurationError, match=r"gzip file.*write it again"):
        list(read_rollouts(file))


def test_every_command_reads_a_zstd_file(command):
    Path("old.zst").write_bytes(compressed := zstd.compress(CONTENT))
    assert list(read_rollouts("old.zst")) == list(read_rollouts(VERSION_1))
    assert command("summary", "old.zst").out == command("summary", VERSION_1).out
    assert command("compare", "old.zst", VERSION_1).status == 0
    assert command("replay", "old.zst", *QUIZ, "--json").json["replayed"] == 3
    command("export", "old.zst", "-o", "sft.zst")
    command("export", VERSION_1, "-o", "sft.jsonl")
    assert zstd.decompress(Path("sft.zst").read_bytes()) == Path("sft.jsonl").read_bytes()
    done = command("eval", "--plugin", "example_counter", "--agent", "reference", "-o", "old.zst")
    assert "old.zst is compressed" in done.err and Path("old.zst").read_bytes() == compressed
    Path("old.zst").write_bytes(compressed[:-9])
    assert "cut short" in command("summary", "old.zst").err


def test_a_gzipped_file_is_replayed_and_never_written_to(command):
    Path("old.jsonl.gz").write_bytes(GZIPPED)
    assert command("replay", "old.jsonl.gz", *QUIZ, "--json").json["replayed"] == 3
    for writer, expected in (
        (["eval", "--plugin", "example_counter", "--agent", "reference"], "old.jsonl.gz is compressed"),
        (["replay", VERSION_1, *QUIZ], "old.jsonl.gz holds rollouts that replay did not write"),
    ):
        done = command(*writer, "-o", "old.jsonl.gz")
        assert done.status == 2 and expected in done.err
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"old.jsonl.gz": GZIPPED}
