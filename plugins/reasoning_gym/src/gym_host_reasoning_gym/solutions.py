"""Reference solutions. If a task has many correct answers, the library has no gold answer but may give an example."""

import json

from gym_host_reasoning_gym.generation import Entry

MIN_REFERENCE_REWARDS = {"boxnet": 0.0, "rush_hour": 0.0, "propositional_logic": 0.0}
"""The minimum reward of `get_solution`, if not 1.

The first two have no example; the third's may be trivial or false.
"""
_EXAMPLE_KEYS = {
    "graph_color": "possible_answer",
    "propositional_logic": "example_answer",
    "rubiks_cube": "example_correct_answer",
}


def get_solution(dataset: str, entry: Entry) -> str | None:
    solution = entry["metadata"][_EXAMPLE_KEYS[dataset]] if dataset in _EXAMPLE_KEYS else entry["answer"]
    return solution if solution is None or isinstance(solution, str) else json.dumps(solution)
