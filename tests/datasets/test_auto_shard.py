"""`--shard auto`."""

import pytest
from pydantic import ValidationError

from gym_host.datasets.selection_options import SelectionOptions


def build_slurm_variables(**values):
    return {f"SLURM_ARRAY_TASK_{name.upper()}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (build_slurm_variables(id=2, count=4), (2, 4)),
        (build_slurm_variables(id=4, count=4, min=1, max=4, step=1), (3, 4)),
        (build_slurm_variables(id=20, count=3, min=10, max=30, step=10), (1, 3)),
        ({"JOB_COMPLETION_INDEX": "1", "JOB_COMPLETION_COUNT": "3"}, (1, 3)),
        (build_slurm_variables(id=1, count=3, min=0, max=7, step=1), "without gaps"),
        (build_slurm_variables(id=1), "SLURM_ARRAY_TASK_COUNT, which is not set"),
        ({"JOB_COMPLETION_INDEX": "1"}, "set JOB_COMPLETION_COUNT"),
        ({"JOB_COMPLETION_INDEX": "3", "JOB_COMPLETION_COUNT": "3"}, "there is no --shard 3/3"),
        ({}, "neither is set"),
    ],
)
def test_auto_shard_reads_scheduler_variables(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    if isinstance(expected, tuple):
        assert SelectionOptions(shard="auto").shard == expected
    else:
        with pytest.raises(ValidationError, match=expected):
            SelectionOptions(shard="auto")
