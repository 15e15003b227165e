"""Rollouts that different code or different task files graded are not mixed."""

import json
import linecache
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from gym_host import ConfigurationError

ENVIRONMENT = """
from pathlib import Path
from gym_host import Environment, Grade, hookimpl

class Graded(Environment):
    name = "graded"

    def tasks(self):
        return [{"task_id": name, "prompt": "Go."} for name in "abc"]

    def get_task_files(self, task):
        return [Path("tasks", task.task_id)]

    async def run(self, request, cleanup):
        IMPORT
        await (await self.seed_agent(request, None, cleanup)).respond()
        return Grade(reward=scoring.REWARD)

    async def solve(self, task, turn):
        return "Done."

@hookimpl
def gym_environments():
    return [Graded]
"""
EVAL = ("eval", "--agent", "reference", "-o", "out.jsonl")


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture(autouse=True)
def project(command, monkeypatch):
    """A plugin that is one file, an installed package, and the files of three tasks."""
    write_files(
        {
            "src/loose.py": ENVIRONMENT.replace("IMPORT", "import os, json; import scoring"),
            "src/scoring.py": "from weights import REWARD\n",
            "src/weights/__init__.py": "REWARD, CHECKER = 1, 'checker.py'\n",
            "src/checker.py": "",
            "src/unrelated.py": "",
            "site/packaged/__init__.py": "import dependency\n" + ENVIRONMENT.replace("IMPORT", "from . import scoring"),
            "site/packaged/scoring.py": "REWARD = 1\n",
            "site/packaged/tasks.jsonl": "",
            "site/dependency.py": "",
            "site/packaged-1.dist-info/METADATA": "Name: packaged\nVersion: 1\n",
            "site/packaged-1.dist-info/entry_points.txt": "[gym_host]\npackaged = packaged\n",
            **{f"tasks/{name}/tests/test.sh": "exit 0\n" for name in "abc"},
        }
    )
    for directory in ("src", "site"):
        monkeypatch.syspath_prepend(Path(directory).resolve())
    yield
    for name in ("scoring", "weights", "packaged", "packaged.scoring", "dependency"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("plugin", "edited", "expected"),
    [
        ("src/loose.py", "src/loose.py", "the source of plugin 'loose' has changed"),
        ("src/loose.py", "src/scoring.py", "the source of plugin 'loose' has changed"),
        ("src/loose.py", "src/weights/__init__.py", "the source of plugin 'loose' has changed"),
        ("src/loose.py", "src/checker.py", "the source of plugin 'loose' has changed"),
        ("src/loose.py", "src/unrelated.py", None),
        ("packaged", "site/packaged/scoring.py", "the source of plugin 'packaged' has changed"),
        ("packaged", "site/packaged/tasks.jsonl", None),
        ("packaged", "site/dependency.py", None),
        ("packaged", "tasks/b/tests/test.sh", "the files of the task 'b' have changed"),
        ("packaged", "tasks/b/tests/added.py", "the files of the task 'b' have changed"),
        ("packaged", "tasks/c/tests/test.sh", None),
    ],
)
def test_resume_is_refused_only_after_an_edit_of_fingerprinted_files(command, plugin, edited, expected):
    assert command(*EVAL, "--plugin", plugin, "--limit", 2).status == 0
    before = Path("out.jsonl").read_bytes()
    with Path(edited).open("a") as file:
        file.write("# edited\n")
    done = command(*EVAL, "--plugin", plugin, "--json")
    if expected:
        assert (done.status, Path("out.jsonl").read_bytes()) == (2, before) and expected in done.err
        done = command(*EVAL, "--plugin", plugin, "--json", "--allow-changes")
    assert done.json["graded"] == 3


DATA_SOURCE = """
HERE = Path(__file__).parent
PROMPT, RUBRIC, STYLES = HERE / "judge.txt", HERE / "rubric.json", HERE / "styles"
VERDICTS = HERE / "verdicts.json"

def save(text):
    VERDICTS.write_text(text)
    with open(HERE / "calls.txt", "a") as file:
        file.write(text)
"""
DATA_FILES = ("judge.txt", "rubric.json", "styles/strict.md")
PACKAGE_DATA_FILES = ("unnamed.yaml", "judge-prompts/a.j2", "judge-prompts/setup.sh", "log_prompt.md")
OUTPUT_FILES = (
    *("verdicts.json", "calls.txt", "judge_cache.json", "cache/1.txt", ".state/1.txt", "logs/1.txt", "log.txt"),
    *("run.log", "old.jsonl", "judge.sqlite", "summary.json", "README.md"),
)


@pytest.mark.parametrize(
    ("plugin", "source", "data_files", "other_files"),
    [
        ("packaged", "site/packaged/__init__.py", DATA_FILES + PACKAGE_DATA_FILES, OUTPUT_FILES),
        ("src/loose.py", "src/loose.py", DATA_FILES, OUTPUT_FILES + PACKAGE_DATA_FILES),
    ],
)
def test_resume_is_refused_after_a_data_file_changes_but_not_after_an_output_file_changes(
    command, plugin, source, data_files, other_files
):
    directory = Path(source).parent
    write_files({source: Path(source).read_text() + DATA_SOURCE})
    write_files({directory / name: "first" for name in data_files + other_files})
    arguments = (*EVAL, "--plugin", plugin, "--eval-workers", 0)
    assert command(*arguments, "--limit", 1).status == 0
    for name in data_files:
        write_files({directory / name: "second"})
        done = command(*arguments)
        assert done.status == 2 and f"a data file of plugin {Path(plugin).stem!r} has changed" in done.err, name
        write_files({directory / name: "first"})
    write_files({directory / name: "second" for name in (*other_files, "cache/2.txt")})
    assert command(*arguments, "--json").json["graded"] == 3


def test_a_file_without_a_data_file_digest_resumes(command, rows):
    write_files({"site/packaged/judge.txt": "first"})
    command(*EVAL, "--plugin", "packaged", "--limit", 1)
    (row,) = rows()
    del row["run"]["setup"]["data_files"]
    write_files({"out.jsonl": json.dumps(row)})
    assert command(*EVAL, "--plugin", "packaged", "--json").json["graded"] == 3


def test_a_rollout_graded_after_a_mid_run_edit_records_the_new_task_digest(command, rows):
    edit = "import scoring; request.task.task_id == 'b' and Path('tasks/a/tests/test.sh').write_text('exit 1')"
    write_files({"src/loose.py": ENVIRONMENT.replace("IMPORT", edit)})
    done = command(*EVAL, "--plugin", "src/loose.py", "--limit", 2, "--repeats", 2, "--concurrency", 1)
    assert done.status == 0 and "The files of the task 'a' have changed during the run" in done.err
    first_a, first_b, second_a, second_b = (row["run"]["task_digest"] for row in rows())
    assert first_a != second_a and first_b == second_b
    assert "different files for the task 'a'" in command("summary", "out.jsonl").err


def test_path_name_mtime_bytecode_and_line_endings_do_not_count(command, monkeypatch):
    command(*EVAL, "--plugin", "src/loose.py", "--limit", 1)
    shutil.move("src", "moved")
    Path("moved/loose.py").rename("moved/renamed.py")
    for path in [*Path("moved").rglob("*.py"), Path("tasks/a/tests/test.sh")]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
        os.utime(path, (0, 0))
    write_files({"moved/weights/__pycache__/x.cpython-399.pyc": "", "tasks/a/__pycache__/x.pyc": ""})
    del sys.modules["scoring"], sys.modules["weights"]
    monkeypatch.syspath_prepend(Path("moved").resolve())
    assert command(*EVAL, "--plugin", "moved/renamed.py", "--json").json["graded"] == 3


def test_a_file_without_fingerprints_resumes(command, rows):
    command(*EVAL, "--plugin", "packaged", "--limit", 1)
    (row,) = rows()
    del row["run"]["setup"]["sources"], row["run"]["task_digest"]
    write_files({"out.jsonl": json.dumps(row), "site/packaged/new.py": "", "tasks/a/tests/test.sh": "exit 1"})
    assert command(*EVAL, "--plugin", "packaged", "--json").json["graded"] == 3


@pytest.mark.parametrize(("edited", "expected"), [("src/scoring.py", "sources.loose"), ("tasks/a/x", "the task 'a'")])
def test_files_of_two_versions_are_not_merged(command, rows, edited, expected):
    arguments = ("eval", "--agent", "reference", "--plugin", "src/loose.py", "--limit", 1)
    command(*arguments, "-o", "first.jsonl")
    write_files({edited: "REWARD = 0\n"})
    command(*arguments, "-o", "second.jsonl")
    write_files({"second.jsonl": json.dumps({**rows("second.jsonl")[0], "rollout_index": 1})})
    done = command("summary", "first.jsonl", "second.jsonl")
    assert done.status == 2 and expected in done.err
    assert command("summary", "first.jsonl", "second.jsonl", "--allow-changes").status == 0


@pytest.mark.slow
def test_a_host_reports_the_code_that_it_imported_and_the_current_task_files(command, start_host):
    serve = ("--plugin", "src/loose.py", "--agent", "reference")
    command(*EVAL, "--plugin", "src/loose.py", "--limit", 1)
    host = start_host(*serve, env={"PYTHONPATH": "src"})
    write_files({"src/scoring.py": "REWARD = 0\n"})
    assert command(*EVAL, "--url", host.url, "--limit", 2).status == 0
    write_files({"tasks/b/tests/test.sh": "exit 1\n"})
    assert "the files of the task 'b' have changed" in command(*EVAL, "--url", host.url).err
    restarted = start_host(*serve, env={"PYTHONPATH": "src"})
    assert "the source of plugin 'loose' has changed" in command(*EVAL, "--url", restarted.url).err


SCRIPT = """
import gym_host

def grade(text):
    return {reward}

@gym_host.environment(tasks=[{{"prompt": "Go."}}])
async def inline(episode):
    return grade((await (await episode.agent()).respond()).text)

inline.solution(lambda task, turn: "Done.")
gym_host.evaluate(inline, agent="reference", repeats={repeats}, output="out.jsonl")
"""


@pytest.mark.slow
def test_a_script_may_change_its_options_but_not_its_grader():
    def run_script(**values):
        write_files({"script.py": SCRIPT.format(**values)})
        return subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=False).stderr

    assert "1 of 1 rollout graded" in run_script(reward=1, repeats=1)
    assert "2 of 2 rollouts graded" in run_script(reward=1, repeats=2)
    assert "the source of plugin 'inline' has changed" in run_script(reward=0, repeats=3)


CLOSURE_SCRIPT = """
import os, time, gym_host, helper
WEIGHTS = {"a": 1}
STARTED, calls = time.time(), []
text = "option"

def build(threshold, pid):
    count = 0

    @gym_host.environment(tasks=[{"prompt": "Go."}])
    async def inline(episode):
        nonlocal count
        count += 1
        calls.append((STARTED, pid))
        (await (await episode.agent()).respond()).text
        return WEIGHTS["a"] * threshold * helper.SCALE

    inline.solution(lambda task, turn: "Done.")
    return inline

inline = build(0.5, os.getpid())
for _ in range(2):
    gym_host.evaluate(inline, agent="reference", repeats=2, output="out.jsonl")
"""


@pytest.mark.parametrize(
    ("edited", "old", "new", "is_refused"),
    [
        ("script.py", '{"a": 1}', '{"a": 0}', True),
        ("script.py", "build(0.5", "build(-0.5", True),
        ("helper.py", "1", "20", True),
        ("script.py", '"option"', '"another option"', False),
        ("script.py", "repeats=2", "repeats=3", False),
    ],
)
def test_resume_is_refused_only_after_an_edit_of_a_script_value_that_grades(monkeypatch, edited, old, new, is_refused):
    write_files({"script.py": CLOSURE_SCRIPT, "helper.py": "SCALE = 1\n"})
    monkeypatch.syspath_prepend(Path.cwd())

    def run_script():
        linecache.clearcache()
        try:
            runpy.run_path(str(Path("script.py").resolve()), run_name="__main__")
        finally:
            sys.modules.pop("helper", None)

    run_script()
    write_files({edited: Path(edited).read_text().replace(old, new)})
    with pytest.raises(ConfigurationError, match="'inline' has changed") if is_refused else nullcontext():
        run_script()


SELF_EDITING = """
import os, signal
from pathlib import Path
import gym_host

@gym_host.environment(tasks=[{"prompt": "Go."}])
async def editing(episode):
    if not (source := Path(__file__).read_text()).endswith("# edited"):
        Path(__file__).write_text(source + "# edited")
        os.kill(os.getpid(), signal.SIGKILL)
    await (await episode.agent()).respond()
    return 1

editing.solution(lambda task, turn: "Done.")
"""


@pytest.mark.slow
def test_a_replacement_worker_does_not_grade_with_edited_code(rows):
    write_files({"editing.py": SELF_EDITING})
    arguments = [sys.executable, "-m", "gym_host", *EVAL, "--plugin", "editing.py"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "'editing' has changed during the run" in done.stderr, done.stderr
    assert all("failure" in row for row in rows())
