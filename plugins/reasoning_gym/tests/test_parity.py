"""Parity with direct calls to the library."""

import random
import re

import pytest
from reasoning_gym import create_dataset
from reasoning_gym.utils import extract_answer

from gym_host_reasoning_gym.catalog import CATEGORIES
from gym_host_reasoning_gym.generation import DatasetSpec
from gym_host_reasoning_gym.grading import compute_reward
from gym_host_reasoning_gym.solutions import get_solution

SEED = 1
NO_GOLD = {"boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"}
DEPEND_ON_SIZE_OR_HASHES = {
    *("acre", "gsm_symbolic", "list_functions"),
    *("isomorphic_strings", "polynomial_multiplication", "ransom_note"),
}
REWARD_WRONG_ANSWERS = {"coin_flip", "game_of_life_halting", "number_sorting", "puzzle24"}
OTHER_PARTIAL_CREDIT = {"acre", "syllogism", "propositional_logic"}
JUNK_SCORES = {
    "emoji_mystery": 0.2,
    "figlet_font": 0.2,
    "letter_jumble": 0.4,
    "pool_matrix": 0.1,
    "spell_backward": 0.5,
}


def generate_variants(gold, rng):
    """Yield mutations of `gold`: a character deleted, duplicated or swapped, a number changed, and others."""
    for _ in range(3 if gold else 0):
        index = rng.randrange(len(gold))
        yield gold[:index] + gold[index + 1 :]
        yield gold[:index] + gold[index] + gold[index:]
        yield gold[:index] + gold[index + 1 : index + 2] + gold[index] + gold[index + 2 :]
    for number in rng.sample(numbers := list(re.finditer(r"\d+", gold)), min(3, len(numbers))):
        yield f"{gold[: number.start()]}{int(number[0]) + 1}{gold[number.end() :]}"
    yield from (gold[: len(gold) // 2], gold.swapcase(), f"It is {gold}.", " ".join(reversed(gold.split())))


def test_all_but_two_datasets_are_supported():
    assert len(CATEGORIES) == 104


@pytest.mark.parametrize("name", CATEGORIES)
async def test_question_and_gold_score_match_library(runner, name, get_entry):
    upstream = create_dataset(name, seed=SEED, size=3)
    for index in (2,) if DatasetSpec(name).needs_generation_subprocess else (0, 1, 2):
        differs_from_upstream = name in DEPEND_ON_SIZE_OR_HASHES
        entry = get_entry(name, SEED + index) if differs_from_upstream else upstream[index]
        episode = await runner.host.open_episode(task={"dataset": name, "number": SEED + index})
        assert episode.messages[-1] == {"role": "user", "content": entry["question"]}
        assert (entry["answer"] is None) == (name in NO_GOLD)
        gold = get_solution(name, entry)
        reply = f"Let me see.\n<answer>{gold}</answer>"
        result = (await episode.turn(reply)).result
        if gold is not None:
            assert result.reward == upstream.score_answer(extract_answer(reply), entry) == 1


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")  # of the library's eval
@pytest.mark.parametrize("name", sorted(set(CATEGORIES) - REWARD_WRONG_ANSWERS - {"boxnet", "rush_hour"}))
def test_gold_variants_get_library_score(name, get_entry):
    upstream, entry, rng = create_dataset(name, seed=0, size=1), get_entry(name), random.Random(name)
    for variant in filter(None, map(str.strip, generate_variants(get_solution(name, entry), rng))):
        if name == "countdown" and re.search(r"\*\*|//", variant):
            continue
        if name == "propositional_logic" and re.search("[a-z]", variant):
            continue
        try:
            upstream_score = upstream.score_answer(variant, entry)
        except ValueError:
            upstream_score = 0
        reward = compute_reward(DatasetSpec(name), variant, entry)
        assert (reward == 1) == (upstream_score == 1), variant
        gold, text = (string.replace(",", "") for string in (get_solution(name, entry), variant))
        if reward == 0 and gold in text:  # the library rewards any text around the gold
            continue
        if name not in OTHER_PARTIAL_CREDIT:
            assert reward == (upstream_score if upstream_score > JUNK_SCORES.get(name, 0.05) else 0), variant


def test_datasets_without_example_reward_correct_answers():
    squares = {"0.5_0.5": ["box_red", "target_red"], "0.5_1.5": ["box_blue", "target_blue"]}
    plan = '[{"Agent[0.5, 0.5]": "move(box_red, target_red)"}]'
    assert compute_reward(DatasetSpec("boxnet"), plan, {"answer": None, "metadata": {"initial_state": squares}}) == 0.5
    board = {"answer": None, "metadata": {"board_config": "o" * 12 + "AAoooo" + "o" * 18}}
    assert [compute_reward(DatasetSpec("rush_hour"), moves, board) for moves in ("A+4", "A+1")] == [1, 0]
