"""Ids, settings, the summary and `check`."""

import dataclasses
import itertools
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from pydantic_core import to_jsonable_python
from reasoning_gym import create_dataset
from reasoning_gym.arithmetic.basic_arithmetic import find_common_divisors
from reasoning_gym.factory import DATASETS
from reasoning_gym.utils import SYSTEM_PROMPTS

from gym_host import ConfigurationError, EpisodeError, Host, HostError, evaluate
from gym_host.testing import ScriptedModel, check_plugin
from gym_host_reasoning_gym.catalog import CATEGORIES
from gym_host_reasoning_gym.generation import DatasetSpec, generate_entry
from gym_host_reasoning_gym.patches import _find_common_divisors
from gym_host_reasoning_gym.settings import ReasoningGymSettings
from gym_host_reasoning_gym.solutions import get_solution

PRINT_TASKS = """
import json, sys
from gym_host_reasoning_gym.generation import DatasetSpec, generate_entry
from gym_host_reasoning_gym.solutions import get_solution
entries = [(name, generate_entry(DatasetSpec(name), number)) for name, number in json.load(sys.stdin)]
print(json.dumps([[entry["question"], get_solution(name, entry)] for name, entry in entries]))
"""


def test_task_is_deterministic_across_processes_and_order(get_entry):
    """The solution must match too, or `replay` would report a different `expected_answer`."""
    keys = [
        (name, n) for name in CATEGORIES for n in ((3,) if DatasetSpec(name).needs_generation_subprocess else (3, 4, 5))
    ]
    keys += [("knight_swap", 2), ("knight_swap", 4)]
    local_tasks = {key: [get_entry(*key)["question"], get_solution(key[0], get_entry(*key))] for key in keys}
    keys.reverse()
    options = {"env": {**os.environ, "PYTHONHASHSEED": "1"}, "input": json.dumps(keys), "text": True}
    subprocess_tasks = json.loads(subprocess.check_output([sys.executable, "-c", PRINT_TASKS], **options))
    assert dict(zip(keys, subprocess_tasks, strict=True)) == local_tasks


@pytest.mark.parametrize("name", ["basic_arithmetic", "number_sequence", "bf", "pool_matrix"])
def test_patch_changes_no_task_and_prints_nothing(name, capsys):
    module = vars(sys.modules[DATASETS[name][0].__module__])
    before = module.copy()
    generated = [generate_entry(DatasetSpec(name), number) for number in range(60)]
    assert (capsys.readouterr().out, module) == ("", before)
    assert generated == list(create_dataset(name, seed=0, size=60))


def test_divisors_are_in_the_librarys_order():
    for a in range(-40, 400):
        for b in (0, -12, 360):
            assert _find_common_divisors(a, b) == find_common_divisors(a, b)


def test_tasks_that_hang_the_library_are_generated():
    """Unpatched, the library would test a billion divisors, or square a number until it runs out of memory."""
    digits = {"min_digits": 9, "max_digits": 9, "min_terms": 6}
    for spec, count in ((DatasetSpec("basic_arithmetic", digits, "x"), 100), (DatasetSpec("number_sequence"), 3000)):
        assert all(generate_entry(spec, number)["answer"] for number in range(count))


@pytest.mark.parametrize("name", ["list_functions", "pool_matrix"])
def test_global_random_state_is_neither_read_nor_changed(name):
    def generate_questions(seed):
        random.seed(seed), np.random.seed(seed)
        generated = [generate_entry(DatasetSpec(name), number)["question"] for number in range(50)]
        assert (random.random(), np.random.rand()) == (random.Random(seed).random(), np.random.RandomState(seed).rand())
        return generated

    assert generate_questions(1) == generate_questions(2)


def test_limit_selects_mix_of_datasets_lazily():
    result = evaluate("reasoning_gym", settings={"size": 2**32}, limit=5, agent="reference", eval_workers=0)
    assert result.summary["metrics"] == dict.fromkeys(list(CATEGORIES)[:5], 1)


def test_resume_may_change_tasks_but_not_difficulty(tmp_path):
    def run_evaluation(workers=0, **settings):
        output = tmp_path / "out.jsonl"
        return evaluate("reasoning_gym", settings=settings, agent="reference", output=output, eval_workers=workers)

    first = run_evaluation(datasets="gcd", size="2").rollouts
    second = run_evaluation(workers=1, datasets="gcd, lcm", size="2", seed="1", spread_seeds=False).rollouts
    assert sorted(row["task_id"] for row in second) == ["gcd-0", "gcd-1", "gcd-2", "lcm-1", "lcm-2"]
    assert second[:2] == first
    with pytest.raises(ConfigurationError, match="difficulty"):
        run_evaluation(datasets="gcd", difficulty={"gcd": {"max_value": 50}})


def test_different_seeds_share_no_task():
    first_numbers = sorted(ReasoningGymSettings(seed=seed).first_number for seed in range(1000))
    assert first_numbers[0] == 0
    assert min(second - first for first, second in itertools.pairwise([*first_numbers, 2**32])) >= 1_000_000


def test_file_without_spread_seeds_resumes_with_its_own_tasks(tmp_path):
    output = tmp_path / "out.jsonl"

    def run_evaluation(**settings):
        settings = {"datasets": "gcd", "size": 2, **settings}
        result = evaluate("reasoning_gym", settings=settings, agent="reference", output=output, eval_workers=0)
        return sorted(row["task_id"] for row in result.rollouts)

    run_evaluation(seed=7, size=1, spread_seeds=False)
    rollout = json.loads(output.read_text())
    del rollout["run"]["setup"]["reasoning_gym.spread_seeds"]
    output.write_text(f"{json.dumps(rollout)}\n")
    with pytest.raises(ConfigurationError, match="--set spread_seeds=false"):
        run_evaluation(seed=7)
    assert run_evaluation(seed=7, spread_seeds=False) == ["gcd-7", "gcd-8"]
    assert run_evaluation(size=1) == ["gcd-0", "gcd-7", "gcd-8"]
    output.unlink()
    assert run_evaluation(seed=1) == ["gcd-2654435761", "gcd-2654435762"]


def test_the_summary_has_each_datasets_mean(gym_model):
    gold = generate_entry(DatasetSpec("gcd"), 0)["answer"]
    model = gym_model(
        [f"<answer>{gold}</answer>", "<answer>x</answer>", "<answer", ScriptedModel.call("solve", {}), ""]
    )
    options = {"model": "scripted", "model_url": model.url, "concurrency": 1, "eval_workers": 0}
    result = evaluate("reasoning_gym", settings={"datasets": ["gcd", "lcm"], "size": 2}, **options)
    assert result.summary["metrics"] == {"gcd": 0.5, "lcm": 0}
    assert (result.summary["failures"], result.summary["means"]) == (0, {"answered": 0.5})


async def test_difficulty_from_a_command_line_changes_the_task_and_its_id():
    overrides = {"difficulty.chain_sum.min_terms": "9", "difficulty.chain_sum.max_terms": "9", "prompt": "direct"}
    async with Host(["reasoning_gym"], settings={"datasets": '["chain_sum", "gcd"]', "size": 1, **overrides}) as host:
        custom_id, default_id = (task["task_id"] for task in await host.tasks())
        messages = (await host.open_episode(task_id=custom_id)).messages
    assert (custom_id, default_id) == ("chain_sum-0-bd48f3", "gcd-0")
    question = create_dataset("chain_sum", seed=0, min_terms=9, max_terms=9)[0]["question"]
    assert [message["content"] for message in messages] == [SYSTEM_PROMPTS["direct"], question]


@pytest.mark.parametrize("name", CATEGORIES)
def test_every_option_can_be_given_as_text(name):
    defaults = {key: value for key, value in dataclasses.asdict(DATASETS[name][1]()).items() if value is not None}
    defaults = to_jsonable_python({key: defaults[key] for key in defaults.keys() - {"seed", "size"}})
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in defaults.items()}
    options = ReasoningGymSettings(difficulty={name: texts}).difficulty.get(name, {})
    assert to_jsonable_python(options) == defaults
    DATASETS[name][1](**options)


async def test_partial_credit_can_be_disabled():
    gold = generate_entry(DatasetSpec("gcd"), 0)["answer"]
    for partial_credit, reward in ((True, len(gold) / (len(gold) + 4)), (False, 0)):
        async with Host(["reasoning_gym"], settings={"datasets": "gcd", "partial_credit": partial_credit}) as host:
            episode = await host.open_episode()
            assert (await episode.turn(f"<answer>**{gold}**</answer>")).result.reward == reward


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"datasets": "sudoko"}, "did you mean 'sudoku'"),
        ({"datasets": "codeio"}, "running programs"),
        ({"datasets": ""}, "at least 1"),
        ({"size": 0}, "size"),
        ({"seed": 2**32}, "at most"),
        ({"difficulty.chainsum.min_terms": "3"}, "did you mean 'chain_sum'"),
        ({"difficulty.chain_sum.min_term": "3"}, "did you mean 'min_terms'"),
        ({"difficulty.chain_sum.seed": "3"}, "no option 'seed'"),
        ({"difficulty.chain_sum.min_terms": "many"}, "chain_sum.min_terms cannot be 'many'"),
        ({"difficulty.chain_sum.min_terms": "99"}, "chain_sum rejects its difficulty options: max_terms"),
    ],
)
async def test_invalid_setting_error_names_the_cause(settings, message):
    with pytest.raises(ConfigurationError, match=message):
        async with Host(["reasoning_gym"], settings=settings):
            pass


async def test_inline_task_with_unsupported_dataset_is_rejected(runner):
    with pytest.raises(HostError, match="not supported"):
        await runner.host.open_episode(task={"dataset": "codeio", "number": 0})


async def test_generation_timeout_fails_the_episode():
    async with Host(["reasoning_gym"], settings={"datasets": "zebra_puzzles", "generation_timeout": 0.001}) as host:
        with pytest.raises(EpisodeError, match="raise generation_timeout"):
            await host.open_episode()


def test_plugin_passes_check():
    check_plugin(["reasoning_gym"])
