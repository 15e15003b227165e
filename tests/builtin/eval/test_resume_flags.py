"""A refused resume names the flags that continue the recorded run."""

import re
import shlex
from pathlib import Path

import pytest

from gym_host.testing import ScriptedModel

PLUGIN = """
from typing import Literal
from pydantic import BaseModel, Field
from gym_host import environment

class Inner(BaseModel):
    depth: int = 1

class Settings(BaseModel):
    mode: Literal["easy", "very hard"] = "easy"
    fixes: bool = True
    network: bool = Field(False, json_schema_extra={"grants_access": True})
    label: str = ""
    inner: Inner = Inner()

@environment(tasks=[{"task_id": "t", "prompt": "Go."}], settings=Settings, name="NAME")
async def play(episode):
    await (await episode.agent()).respond()
    return episode.settings.inner.depth + 10 * episode.settings.network
"""


@pytest.fixture
def run_eval(command, background):
    for name in ("one", "two"):
        Path(f"{name}.py").write_text(PLUGIN.replace("NAME", name))
    model = background(ScriptedModel(lambda body: "Done."))
    arguments = ("eval", "--plugin", "one.py", "--model", "m", "--model-url", model.url, "-o", "out.jsonl")
    return lambda flags: command(*arguments, *shlex.split(flags))


@pytest.mark.parametrize(
    ("flags", "common"),
    [
        ("--set fixes=false", ""),
        ("--set mode='very hard' --set inner.depth=3", ""),
        ("--set one.fixes=false", "--plugin two.py --where environment=one"),
        ("--max-steps 3 --max-calls 7", ""),
        ("--temperature 0.5 --sampling '{\"top_k\": 20}'", ""),
        ("--system-prompt '@@home, be brief'", ""),
    ],
)
def test_the_named_flags_continue_the_run(run_eval, flags, common):
    assert run_eval(f"{flags} {common}").status == 0
    refused = run_eval(common)
    assert (refused.status, re.search(r"run it with (.*)\. Otherwise", refused.err)[1]) == (2, flags)
    assert run_eval(f"{flags} {common} --repeats 2 --json").json["graded"] == 2


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("--set label=private", "", "run it with the earlier value of --set label."),
        ("", "--temperature 1", "run it without --temperature."),
        ("", "--token-ids", "run it without --token-ids."),
    ],
)
def test_a_value_that_the_file_does_not_hold_is_described(run_eval, first, second, expected):
    run_eval(first)
    assert expected in run_eval(second).err


def test_replay_restores_settings_but_not_one_that_grants_access(run_eval, command):
    run_eval("--set inner.depth=3 --set network=true")
    replay = ("replay", "out.jsonl", "--plugin", "one.py", "--json")
    assert command(*replay).json["mean_reward"] == 3
    assert command(*replay, "--set", "network=true").json["changed"] == 0
    assert command(*replay, "--set", "inner.depth=1").json["mean_reward"] == 1
