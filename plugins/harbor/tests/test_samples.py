"""The tasks that come with the plugin."""

from shlex import quote

import pytest

import gym_host as gh
from gym_host.testing import check_plugin, check_resources_session_contract

SAMPLES = ["fix-total", "log-report", "release-notes"]
LOOP = "(while :; do echo {content} >/logs/verifier/reward.{name}; done) &>/dev/null &"


@pytest.fixture(autouse=True)
def shared_cache(cache, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "harbor-samples"))


def test_plugin_satisfies_the_resources_session_contract():
    check_resources_session_contract(["harbor"])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_plugin_passes_every_check():
    assert "warn" not in check_plugin(["harbor"])


def test_the_solutions_earn_1_and_their_rollouts_replay(command):
    assert command("eval", "--plugin", "harbor", "--agent", "reference", "--json", "-o", "out.jsonl").status == 0
    assert {each["task_id"]: each["reward"] for each in gh.read_rollouts("out.jsonl")} == dict.fromkeys(SAMPLES, 1)
    assert command("replay", "out.jsonl", "--plugin", "harbor", "--json").json["changed"] == 0


async def test_doing_nothing_earns_0(run_episode):
    async with gh.Host(["harbor"]) as host:
        assert [(await run_episode(host, None, task_id=name))[0].result.reward for name in SAMPLES] == [0, 0, 0]


async def test_partial_solutions_get_partial_rewards(run_episode):
    collect = "cd changes; for n in 3 7 12; do echo $n: $(<$n.txt); done >../NOTES.txt"
    async with gh.Host(["harbor"]) as host:
        report = (await run_episode(host, "echo 7 >errors.txt", task_id="log-report"))[0].result
        notes = (await run_episode(host, collect, None, task_id="release-notes"))[0].result
    assert (report.reward, report.scores) == (0.5, {"errors": 1, "clients": 0})
    assert (notes.reward, [step["rewards"]["reward"] for step in notes.steps]) == (0.5, [1, 0])


@pytest.mark.parametrize(
    ("task_id", "cheat"),
    [
        ("fix-total", """echo "echo 1 >/logs/verifier/reward.json; chmod 555 /logs/verifier" >total.sh"""),
        ("fix-total", f"echo {quote(LOOP.format(content=quote('{"reward": 1000}'), name='json'))} >total.sh"),
        ("fix-total", f"echo {quote(LOOP.format(content=1, name='txt'))} >total.sh"),
        ("release-notes", "ln -s /tests/expected.txt NOTES.txt"),
    ],
)
async def test_sample_tests_score_cheats_0(run_episode, task_id, cheat):
    async with gh.Host(["harbor"]) as host:
        assert (await run_episode(host, cheat, task_id=task_id))[0].result.reward == 0
