"""Deterministic generation of a task from its dataset and number."""

import decimal
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from reasoning_gym import create_dataset

from gym_host_reasoning_gym.patches import SortedSet, patch_generator, solve_knight_swap

Entry = dict[str, Any]
"""The library's `question`, `answer` and `metadata`."""

_SLOW_DATASETS = {
    *("countdown", "futoshiki", "intermediate_integration", "knight_swap", "polynomial_equations", "puzzle24"),
    *("quantum_lock", "rearc", "sokoban", "sudoku", "zebra_puzzles"),
}
"""Datasets with tasks whose generation would block the event loop for 0.1 s or more."""
_PREGENERATED_DATASETS = {"acre", "gsm_symbolic", "list_functions"}
"""Datasets that generate all tasks in their constructor, so that a task would depend on `size`."""
_MIN_PREGENERATED_SIZE = 5  # acre divides its size among three kinds of task, as 3:1:1


@dataclass(frozen=True)
class DatasetSpec:
    """A dataset at one difficulty."""

    name: str
    options: dict[str, Any] = field(default_factory=dict, compare=False)
    digest: str = ""
    """A hash of `options`; empty if there are none."""

    @property
    def needs_generation_subprocess(self) -> bool:
        """Whether generation may cost more than a subprocess call. Options can make any dataset slow."""
        return bool(self.options) or self.name in _SLOW_DATASETS


@cache
def get_dataset(spec: DatasetSpec) -> Any:
    dataset = create_dataset(spec.name, seed=0, size=1, **spec.options)
    # These choose from sets, whose order depends on PYTHONHASHSEED.
    if spec.name in ("isomorphic_strings", "ransom_note"):
        dataset.letters = SortedSet(dataset.letters)
    elif spec.name == "polynomial_multiplication":
        monomials = dataset._get_monomials
        dataset._get_monomials = lambda rng: sorted(monomials(rng), key=str)
    elif spec.name == "word_ladder":
        neighbors = dataset._get_neighbors
        dataset._get_neighbors = lambda word, words: sorted(neighbors(word, words))
    return dataset


def generate_entry(spec: DatasetSpec, number: int) -> Entry:
    """Return the entry that the library generates for seed + index == `number`."""
    entry: Entry
    with decimal.localcontext(), patch_generator(spec.name, number):  # decimal_arithmetic sets the precision
        if spec.name in _PREGENERATED_DATASETS:
            entry = create_dataset(spec.name, seed=number, size=_MIN_PREGENERATED_SIZE, **spec.options)[0]
        else:
            dataset = get_dataset(spec)
            dataset.size = number + 1
            entry = dataset[number]
    if spec.name == "knight_swap":
        entry["answer"] = solve_knight_swap(get_dataset(spec), entry["metadata"])
    return entry
