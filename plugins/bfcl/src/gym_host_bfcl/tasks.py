"""The task model, and the loader of the upstream data files."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, model_validator

from gym_host import Task
from gym_host_bfcl import upstream
from gym_host_bfcl.backends import BACKEND_CLASSES
from gym_host_bfcl.categories import ANY_CALL_EXPECTED, CATEGORIES, MULTI_TURN, NO_CALL_EXPECTED, WITHOUT_GOLD
from gym_host_bfcl.copying import deep_copy


class BFCLTask(Task):
    """`prompt` is the first turn. All other fields except `category` and `later_turns` are upstream's."""

    category: str
    ground_truth: list[Any] = Field(default_factory=list)
    function: list[dict[str, Any]] = Field(default_factory=list)
    """The tools of a single-turn task."""
    involved_classes: list[str] = Field(default_factory=list)
    """The backends whose methods are the tools of a multi-turn task."""
    initial_config: dict[str, Any] = Field(default_factory=dict)
    later_turns: list[list[dict[str, Any]]] = Field(default_factory=list)
    missed_function: dict[str, list[str]] = Field(default_factory=dict)
    """Maps a turn index to the tools that become available in that turn."""

    def __deepcopy__(self, memo: Any = None) -> Self:
        """The host copies the task for each episode."""
        return deep_copy(self)

    @property
    def expected_rewards(self) -> dict[str, float]:
        """For `gym-host check`: junk is correct if any call is accepted, or if the task has no tools to call."""
        rewards_junk = self.category in ANY_CALL_EXPECTED or (self.category in NO_CALL_EXPECTED and not self.function)
        return {"junk": float(rewards_junk)}

    @model_validator(mode="after")
    def _validate_ground_truth(self) -> Self:
        if self.category not in CATEGORIES:
            raise ValueError(f"category must be one of {', '.join(CATEGORIES)}")
        if self.category not in WITHOUT_GOLD and not any(self.ground_truth):
            raise ValueError(f"a task of {self.category} needs a ground_truth")
        if self.category in MULTI_TURN and len(self.ground_truth) != 1 + len(self.later_turns):
            raise ValueError("ground_truth needs a list of calls for the prompt, and one for each of later_turns")
        return self

    @model_validator(mode="after")
    def _validate_tools(self) -> Self:
        if self.category in MULTI_TURN:
            if not self.involved_classes or not set(self.involved_classes) <= set(BACKEND_CLASSES):
                raise ValueError(f"involved_classes needs one or more of {', '.join(BACKEND_CLASSES)}")
        elif not self.function and self.category not in NO_CALL_EXPECTED:
            raise ValueError(f"a task of {self.category} needs a function")
        for index, function in enumerate(self.function):
            match function:
                case {"name": str(), "description": str(), "parameters": {"properties": dict()}}:
                    continue
            raise ValueError(f"function {index} needs a name, a description, and parameters with properties")
        return self


def read_tasks(category: str) -> Iterator[dict[str, Any]]:
    file = f"BFCL_v4_{category}.json"
    answers = [] if category in WITHOUT_GOLD else upstream.read_rows(f"possible_answer/{file}")
    gold = {row["id"]: row["ground_truth"] for row in answers}
    for row in upstream.read_rows(file):
        first, *later = row["question"]
        yield {
            "task_id": row["id"],
            "category": category,
            "prompt": first,
            "later_turns": later,
            "ground_truth": gold.get(row["id"], []),
            **{key: value for key, value in row.items() if key in BFCLTask.model_fields},
        }
