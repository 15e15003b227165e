"""Settings, tasks, and whole runs with a scripted model."""

import json
import os
import subprocess
import sys

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel, check_plugin, check_resources_session_contract
from gym_host_textarena.catalog import ALL_GAME_IDS, DEFAULT_GAME_IDS, is_solvable

HANOI_SOLUTION = ["[A C]", "[A B]", "[C B]", "[A C]", "[B A]", "[B C]", "[A C]"]


async def list_task_ids(**settings):
    async with gh.Host(["textarena"], settings=settings) as host:
        return [task["task_id"] for task in await host.tasks()]


def test_check_passes_on_every_game():
    assert "ok    textarena: doing nothing" in check_plugin(
        ["textarena"], settings={"size": 1, "games": list(DEFAULT_GAME_IDS)}, limit=len(DEFAULT_GAME_IDS)
    )


def test_resources_session_contract():
    check_resources_session_contract(["textarena"])


async def test_game_and_task_counts_match_readme():
    assert (len(DEFAULT_GAME_IDS), len(ALL_GAME_IDS), len(await list_task_ids(fixes=False))) == (23, 58, 230)


async def test_default_tasks_omit_unwinnable_ones():
    omitted = set(await list_task_ids(fixes=False)) - set(await list_task_ids())
    assert omitted == {
        *(f"{game}-v0:{seed}" for game in ("2048", "UltimateTexasHoldem") for seed in range(10)),
        *(f"FifteenPuzzle-v0:{seed}" for seed in range(10) if not is_solvable("FifteenPuzzle-v0", seed)),
    }
    assert await list_task_ids(games="2048", size=1) == ["2048-v0:0"]


@pytest.mark.parametrize(
    "games", ["2048, sudoku-v0-easy,", '["2048", "Sudoku-v0-easy"]', [2048, "2048-v0", "Sudoku-v0-easy"]]
)
async def test_games_size_and_seed_select_tasks(games):
    expected = ["2048-v0:7", "Sudoku-v0-easy:7", "2048-v0:8", "Sudoku-v0-easy:8"]
    assert await list_task_ids(games=games, size=2, seed=7) == expected


@pytest.mark.parametrize(
    ("game", "reason"),
    [
        *((game, "NLTK's data") for game in ("Wordle-v0", "hangman", "WordLadder-v0-hard", "WordSearch")),
        *((game, "a remote model") for game in ("GuessWho", "TwentyQuestions-v0")),
        ("Klondike", "syntax error"),
        ("Chess-v0", "not a single-player game"),
        ("Sudoko", "did you mean Sudoku-v0"),
        ("Sudoku-v0-raw", "the variants of Sudoku are"),
        ("?", "the games are 2048"),
    ],
)
async def test_unsupported_game_is_rejected_with_reason_and_not_imported(game, reason):
    loaded = {name for name in sys.modules if name.startswith("textarena")}
    with pytest.raises(gh.ConfigurationError, match=reason):
        await list_task_ids(games=game)
    async with gh.Host(["textarena"]) as host:
        with pytest.raises(gh.HostError, match=reason):
            await host.open_episode(task={"game": game, "seed": 0})
    assert loaded == {name for name in sys.modules if name.startswith("textarena")}


@pytest.mark.parametrize("settings", [{"games": ""}, {"games": []}, {"size": 0}, {"seed": -1}])
async def test_invalid_setting_error_names_the_setting(settings):
    with pytest.raises(gh.ConfigurationError, match=next(iter(settings))):
        await list_task_ids(**settings)


def test_thinking_is_not_a_move(gym_play):
    script = [f"<think>[B A] would be wrong.</think>{move}" for move in HANOI_SOLUTION]
    result = gym_play(["textarena"], script, task_id="TowerOfHanoi-v0:0")
    assert (result.reward, result.forfeited) == (1, False)


def test_the_move_of_the_last_step_is_played(gym_play):
    assert gym_play(["textarena"], HANOI_SOLUTION, task_id="TowerOfHanoi-v0:0", max_steps=7).reward == 1
    result = gym_play(["textarena"], HANOI_SOLUTION, task_id="TowerOfHanoi-v0:0", max_steps=4)
    assert (result.reward, result.stop_reason) == (1 / 3, "max_steps")


def test_max_steps_after_invalid_move_is_reported_as_agent_stop(gym_play):
    result = gym_play(["textarena"], ["[A C]", "Hm."], task_id="TowerOfHanoi-v0:0", max_steps=2)
    assert result.ending == "The agent stopped before the game ended."


def make_truncated_response(text):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "length"}
    return ScriptedModel.http(200, {"choices": [choice]})


def test_truncated_reply_is_not_played(gym_play):
    script = [*HANOI_SOLUTION[:-1], make_truncated_response("Perhaps [A C], or")]
    result = gym_play(["textarena"], script, task_id="TowerOfHanoi-v0:0", model_api="chat")
    assert (result.reward, result.stop_reason) == (2 / 3, "max_output_tokens")


def test_resumed_run_adds_tasks_and_replays_under_another_hash_seed(gym_model, tmp_path):
    def reply(body):
        turn = len(body["messages"]) // 2
        if "Hanoi" in body["messages"][0]["content"]:
            return HANOI_SOLUTION[turn]
        return (
            make_truncated_response("[left]")
            if turn == 5
            else ["[left]", "<think>[up]</think>[down]", "[3 3]", "[right]"][turn % 4]
        )

    model, path = gym_model(reply), tmp_path / "rollouts.jsonl"
    options = {"model": "m", "model_url": model.url, "model_api": "chat", "eval_workers": 0, "progress": False}
    gh.evaluate("textarena", settings={"games": "TowerOfHanoi", "size": 2}, output=path, **options)
    run = gh.evaluate("textarena", settings={"size": 1, "games": list(DEFAULT_GAME_IDS)}, output=path, **options)
    assert run.summary["graded"] == len(run.rollouts) == 24
    assert len(run.summary["metrics"]) == 23
    assert (run.summary["metrics"]["TowerOfHanoi-v0"], run.summary["metrics"]["Secretary-v0"]) == (1, -1)
    assert {rollout["run"]["lowest_reward"] for rollout in run.rollouts} == {-1}
    assert "max_output_tokens" in {rollout["stop_reason"] for rollout in run.rollouts}

    command = [sys.executable, "-m", "gym_host", "replay", path, "--plugin", "textarena", "--json"]
    replay = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONHASHSEED": "1"})
    assert replay.returncode == 0, replay.stdout + replay.stderr
    assert json.loads(replay.stdout)


@pytest.mark.parametrize("fixes", [True, False])
def test_file_of_first_release_resumes_only_if_its_rewards_are_unchanged(gym_model, tmp_path, fixes):
    model, path = gym_model(lambda _: "[left]"), tmp_path / "rollouts.jsonl"

    def run_evaluation(size):
        settings = {"games": "RushHour", "size": size, "fixes": fixes}
        options = {"model": "m", "model_url": model.url, "eval_workers": 0, "progress": False}
        return gh.evaluate("textarena", settings=settings, output=path, **options)

    (rollout,) = run_evaluation(1).rollouts
    del rollout["run"]["setup"]["sources"]
    path.write_text(json.dumps(rollout) + "\n")
    if fixes:
        with pytest.raises(gh.ConfigurationError, match="textarena"):
            run_evaluation(2)
    else:
        assert run_evaluation(2).summary["graded"] == 2
