"""Isolates the games from the global `random` state, standard output and the hash seed.

The names are patched in the games' modules. Swapping the global `random` state or `sys.stdout` around each call would
not be thread-safe. Outside `use_random_generator()`, `random` and `print` behave as usual.
"""

import functools
import importlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import textarena
from textarena.envs.registration import ENV_REGISTRY

from gym_host_textarena.catalog import get_family

_generator: ContextVar[random.Random | None] = ContextVar("textarena_random", default=None)


class _RandomProxy:
    """A proxy for the module `random` that uses the current game's generator."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_generator.get(), name, None) or getattr(random, name)


def _print_outside_game(*values: Any, **options: Any) -> None:
    if _generator.get() is None:
        print(*values, **options)


@functools.cache
def isolate_game(game_id: str) -> None:
    """Import the game's module, and patch `random` and `print` in it."""
    module = importlib.import_module(ENV_REGISTRY[game_id].entry_point.partition(":")[0])
    for patched_module in (textarena.core, module):
        vars(patched_module).update(random=_RandomProxy(), print=_print_outside_game)
    if get_family(game_id) in ("Crosswords", "LogicPuzzle"):  # they loop over a set of the reply's moves
        vars(module).update(set=dict.fromkeys)


@contextmanager
def use_random_generator(generator: random.Random) -> Iterator[None]:
    """Within the block, isolated games draw from this generator, and print nothing."""
    token = _generator.set(generator)
    try:
        yield
    finally:
        _generator.reset(token)
