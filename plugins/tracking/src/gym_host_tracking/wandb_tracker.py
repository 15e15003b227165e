"""`--plugin wandb`."""

import os
from typing import Any

from gym_host import hookimpl
from gym_host_tracking.record import COLUMNS, DEFAULT_PROJECT, build_record, require_library

require_library("wandb")


@hookimpl
def gym_evaluation_finished(summary: dict[str, Any]) -> None:
    import wandb

    record = build_record(summary)
    # By default wandb uploads the command line, the console output and the Git state, which are not redacted.
    settings = wandb.Settings(
        console="off",
        disable_git=True,
        disable_job_creation=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
        init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", 20)),  # within the default --cleanup-timeout
    )
    with wandb.init(
        project=os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
        id=record.id,
        name=os.environ.get("WANDB_NAME") or record.name,
        job_type="eval",
        config=record.config,
        resume="allow",
        reinit="create_new",  # a trainer that calls `evaluate()` keeps its own run
        settings=settings,
    ) as run:
        run.log({**record.metrics, "rollouts": wandb.Table(columns=[*COLUMNS], data=[*record.rows])})
