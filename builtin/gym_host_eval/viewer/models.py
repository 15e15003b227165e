"""The scores of a file as a whole, and of each model in it."""

import copy
from itertools import combinations
from typing import Any

from gym_host_eval.rollouts.provenance import diff_setups
from gym_host_eval.rollouts.reader import MAX_REPEATS, Rollout
from gym_host_eval.rollouts.runs import get_setup
from gym_host_eval.statistics.comparison import ScoredRun
from gym_host_eval.statistics.options import SummaryOptions

_MAX_SETUPS = 20


def get_model_name(rollout: Rollout) -> str:
    """Return the model's name, or the agent's if it has no model."""
    setup = get_setup(rollout)
    return next((name for name in (setup.get("model"), setup.get("agent")) if name and type(name) is str), "unknown")


class ModelScores:
    def __init__(self, options: SummaryOptions) -> None:
        self.options = options
        self.combined = ScoredRun(options=options)
        self.by_model: dict[str, ScoredRun] = {}
        self.setups: list[dict[str, Any]] = []
        """The first `_MAX_SETUPS` distinct setups."""
        self._model_indexes: dict[str, int] = {}

    def get_run(self, model: str) -> ScoredRun:
        """Return the scores of `model`, or of all models if it is empty."""
        return self.by_model.get(model) or ScoredRun() if model else self.combined

    def find_mixed_settings(self) -> list[str]:
        """Return the settings that differ within an environment, for which `compare` refuses a file."""
        setups = (self.combined.get_setups(environment)[:_MAX_SETUPS] for environment in self.combined.tasks)
        return sorted({key for group in setups for pair in combinations(group, 2) for key in diff_setups(*pair)})

    def add(self, rollout: Rollout) -> None:
        if len(self.setups) < _MAX_SETUPS and get_setup(rollout) not in self.setups:
            self.setups.append(get_setup(rollout))
        if (model := get_model_name(rollout)) not in self.by_model:
            if len(self.by_model) == 1:  # so far it was the same object as `combined`
                self.by_model = copy.deepcopy(self.by_model)
            self.by_model[model] = ScoredRun(options=self.options) if self.by_model else self.combined
            self._model_indexes[model] = len(self._model_indexes)
        self.by_model[model].add(rollout)
        if len(self.by_model) > 1:
            # Offset each model's rollout indexes, so that no line replaces another model's failure.
            self.combined.add(
                {**rollout, "rollout_index": rollout["rollout_index"] + self._model_indexes[model] * MAX_REPEATS}
            )
