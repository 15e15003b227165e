"""Reasoning Gym's cases for `catalogues.py`. An episode makes a task and scores a reply."""

from reasoning_gym import create_dataset
from reasoning_gym.utils import extract_answer

from catalogues import Case
from gym_host import Host


def make_case(name: str, label: str, episodes_per_round: int, checks_memory: bool = False) -> Case:
    """`run_direct` generates each task first, and stores the correct reply for `run_hosted`."""
    dataset = create_dataset(name, seed=0, size=10**6)
    replies: dict[int, str] = {}

    def run_direct(number: int) -> None:
        entry = dataset[number]
        replies[number] = f"Let me think.\n<answer>{entry['answer']}</answer>"
        assert dataset.score_answer(extract_answer(replies[number]), entry) == 1

    async def run_hosted(host: Host, number: int) -> int:
        episode = await host.open_episode(task_id=f"{name}-{number}")
        correct_reply = replies.pop(number, None)
        result = (await episode.turn(correct_reply or "<answer>7</answer>")).result
        assert result is not None and (correct_reply is None or result.reward == 1)
        return 1

    settings = {"datasets": name, "size": 20_000}
    return Case(f"{name} ({label})", settings, run_direct, run_hosted, episodes_per_round, checks_memory=checks_memory)


def get_cases() -> list[Case]:
    return [
        make_case("chain_sum", "quickest", 200, checks_memory=True),
        make_case("basic_arithmetic", "quick", 100),
        make_case("mini_sudoku", "quick", 100),
        make_case("game_of_life", "slow", 10),
        make_case("simple_integration", "graded in a process", 10),
        make_case("sudoku", "made in a process", 10),
    ]
