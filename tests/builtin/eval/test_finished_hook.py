"""`gym_evaluation_finished`."""

import json
import threading
from types import SimpleNamespace

import pytest

import gym_host as gh

COUNTER = ["--plugin", "example_counter", "--agent", "reference", "--limit", "2"]
TRACKER = """
import json, os, pathlib, gym_host as gh

@gh.hookimpl
def gym_evaluation_finished(summary):
    rewards = [rollout["reward"] for rollout in gh.read_rollouts(summary["rollouts_path"])]
    pathlib.Path("tracked.json").write_text(json.dumps({**summary, "rewards": rewards}))
    os._exit(3)
"""


def build_plugin(name, function):
    return SimpleNamespace(name=name, gym_evaluation_finished=gh.hookimpl(function))


def test_hook_receives_setup_and_rollouts_and_may_crash_its_worker(command, tmp_path):
    (tmp_path / "tracker.py").write_text(TRACKER)
    result = command("eval", *COUNTER, "--plugin", "tracker.py", "--eval-workers", "1", "--json")
    tracked = json.loads((tmp_path / "tracked.json").read_text())
    assert (result.status, result.json["graded"]) == (0, 2)
    assert {key: tracked[key] for key in result.json} == result.json
    assert (tracked["rewards"], tracked["suite"]) == ([1, 1], None)
    assert [setup["agent"] for setup in tracked["setup"].values()] == ["reference"]


@pytest.mark.parametrize("fault", ["raises", "exits", "hangs"])
def test_faulty_hook_affects_neither_the_result_nor_the_next_hook(fault, caplog):
    release, received = threading.Event(), []

    def fail(summary):
        summary.clear()
        if fault != "hangs":
            raise ConnectionError if fault == "raises" else SystemExit
        release.wait()

    async def record(summary):
        received.append(summary["graded"])

    plugins = ["example_counter", build_plugin("faulty", fail), build_plugin("recorder", record)]
    evaluation = gh.evaluate(plugins, agent="reference", limit=2, cleanup_timeout=1)
    release.set()
    assert (len(evaluation.rollouts), evaluation.summary["graded"], received) == (2, 2, [2])
    assert "gym_evaluation_finished of plugin 'faulty'" in caplog.text


def test_hook_receives_no_secret(monkeypatch):
    secret, received = "sk-0123456789abcdefghijklmn", []
    monkeypatch.setenv("OPENAI_API_KEY", secret)

    class Leaky(gh.Environment):
        name = "leaky"

        def tasks(self):
            yield {"prompt": "Go."}

        async def run(self, request, cleanup):
            return gh.Grade(reward=1)

        async def solve(self, task, turn):
            return ""

        def metrics(self, rollouts):
            return {"key": secret}

    gh.evaluate([Leaky, build_plugin("recorder", lambda summary: received.append(summary))], agent="reference")
    assert received[0]["metrics"] == {"key": "[secret]"}
    assert secret not in json.dumps(received)


def test_local_tracker_is_called_for_a_remote_host(start_host):
    host, received = start_host("--plugin", "example_counter", "--agent", "reference"), []
    tracker = build_plugin("recorder", lambda summary: received.append(summary["graded"]))
    for plugins in ([tracker], ["example_counter", tracker]):
        gh.evaluate(plugins, url=host.url, limit=2)
    assert received == [2, 2]
    for name in ("example_weather", "absent"):
        with pytest.raises(gh.ConfigurationError, match=f"does not serve '{name}'"):
            gh.evaluate([name, tracker], url=host.url)
