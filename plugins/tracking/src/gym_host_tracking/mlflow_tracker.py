"""`--plugin mlflow`."""

import json
import os
import re
import time
from typing import Any

from gym_host import hookimpl
from gym_host_tracking.record import COLUMNS, DEFAULT_PROJECT, build_record, iter_leaves, require_library

require_library("mlflow")

_ID_TAG = "gym_host.run_id"
_TABLE_FILE = "rollouts.json"
_INVALID_KEY_CHARACTER = re.compile(r"[^\w.\- ]")
_MAX_KEY_BYTES = 250


@hookimpl
def gym_evaluation_finished(summary: dict[str, Any]) -> None:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    # Unlike `mlflow.start_run`, the client leaves a trainer's active run alone, and records no Git remote.
    client, record = MlflowClient(), build_record(summary)
    if not (experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
    # `log_table` sets the same tag, but needs pandas, which mlflow-skinny lacks.
    tags = {_ID_TAG: record.id, "mlflow.loggedArtifacts": json.dumps([{"path": _TABLE_FILE, "type": "table"}])}
    runs = client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{record.id}'", max_results=1)
    run_id = (runs[0] if runs else client.create_run(experiment_id, tags=tags, run_name=record.name)).info.run_id
    timestamp, status = int(time.time() * 1000), "FAILED"
    try:
        client.log_batch(
            run_id,
            metrics=[Metric(_encode_key(key), value, timestamp, 0) for key, value in record.metrics.items()],
            params=[Param(_encode_key(key), str(value)) for key, value in iter_leaves(record.config)],
            synchronous=True,
        )
        client.log_dict(run_id, summary, "summary.json")
        client.log_dict(run_id, {"columns": COLUMNS, "data": record.rows}, _TABLE_FILE)
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status)


def _encode_key(key: str) -> str:
    """MLflow rejects a whole batch for one invalid key, and the names of groups and tools are arbitrary text."""
    encoded = _INVALID_KEY_CHARACTER.sub(lambda match: f"_{ord(match[0]):02X}", key)
    return encoded.encode()[:_MAX_KEY_BYTES].decode(errors="ignore")
