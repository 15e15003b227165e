"""Patches for generators that are slow, print, or are nondeterministic. Each replaces one module global."""

import threading
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import gcd
from random import Random
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from reasoning_gym.algorithmic import pool_matrix
from reasoning_gym.arithmetic import basic_arithmetic
from reasoning_gym.code.contrib.bfit.Compiler import Optimizer
from reasoning_gym.cognition import number_sequences
from reasoning_gym.games import knight_swap
from reasoning_gym.induction.list_functions import generators
from sympy import divisors

_MAX_TERM = 1000
_NUMPY = SimpleNamespace(**{**vars(np), "random": np.random.RandomState()})
_LOCK = threading.Lock()


def _find_common_divisors(a: int, b: int) -> list[int]:
    """Return the common divisors in the library's order. Its trial division can take minutes."""
    greatest_divisor = gcd(a, b)
    return sorted(divisors(greatest_divisor), key=lambda divisor: (min(divisor, greatest_divisor // divisor), divisor))


class _BoundedRule(number_sequences.PatternRule):  # type: ignore[misc]
    """Abort at the first term above `_MAX_TERM`.

    The library discards such a sequence too, but only after computing all of it, which can take gigabytes.
    """

    def apply(self, sequence: list[int], position: int) -> int:
        if abs(term := super().apply(sequence, position)) > _MAX_TERM:
            raise OverflowError
        return int(term)


class SortedSet(frozenset[str]):
    def __iter__(self) -> Iterator[str]:
        return iter(sorted(super().__iter__()))

    def __sub__(self, other: Set[object]) -> SortedSet:
        return SortedSet(super().__sub__(other))


_PATCHES: dict[str, tuple[ModuleType, str, Callable[[int], object]]] = {
    "basic_arithmetic": (basic_arithmetic, "find_common_divisors", lambda number: _find_common_divisors),
    "number_sequence": (number_sequences, "PatternRule", lambda number: _BoundedRule),
    "bf": (Optimizer, "print", lambda number: lambda *args, **options: None),
    # These two use the global random state, which other plugins share.
    "list_functions": (generators, "random", Random),
    "pool_matrix": (pool_matrix, "np", lambda number: _NUMPY),
}


def patch_generator(dataset: str, number: int) -> AbstractContextManager[None]:
    """Return a context manager that patches the generator of `dataset` for one task, and restores it on exit."""
    if dataset not in _PATCHES:
        return nullcontext()
    module, name, make_value = _PATCHES[dataset]
    return _patch_global(module, name, make_value(number))


def solve_knight_swap(dataset: Any, metadata: dict[str, Any]) -> str:
    """Solve the puzzle deterministically. The library's choice of shortest solution depends on PYTHONHASHSEED."""
    with _patch_global(knight_swap, "frozenset", SortedSet):
        moves = dataset.game_logic.solve_swap(metadata["board"], metadata["pieces"], metadata["start_turn"])
    return str(dataset._format_moves(moves))


@contextmanager
def _patch_global(module: ModuleType, name: str, value: object) -> Iterator[None]:
    with _LOCK:
        original = vars(module).copy()
        setattr(module, name, value)
        try:
            yield
        finally:
            delattr(module, name)
            vars(module).update(original)
