"""The built-in tasks: one for each toolset, action request and topic that usersim ships."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from pyarrow import parquet
from usersim.engine.core._assets import probe_assets_dir
from usersim.engine.core.agentic_bank import load_agentic_bank_default
from usersim.engine.core.seeds import load_seeds

from gym_host_user_sim.settings import BuiltinProbe

Rows = Iterator[tuple[str, dict[str, Any]]]


def load_builtin_tasks(selected_probe: BuiltinProbe | None) -> Iterator[dict[str, Any]]:
    for probe, load_rows in _LOADERS.items():
        if selected_probe in (None, probe):
            for name, row in load_rows():
                yield {"task_id": f"{probe}-{name}", "probe_type": probe, **row}


def _load_toolsets() -> Rows:
    table = parquet.read_table(probe_assets_dir("tool_calling") / "toolsets_seed.parquet")  # type: ignore[no-untyped-call]
    for index, row in enumerate(table.to_pylist()):
        label = re.sub(r"\W+", "_", row["toolset_name"] or row["toolset_category"]).lower()
        yield f"{index:03}-{label}", row


def _load_action_requests() -> Rows:
    for request in load_agentic_bank_default().action_requests:
        yield request.id, {"action_request_id": request.id}


def _load_topics() -> Rows:
    for topic in load_seeds("en_US", "general_open_ended", "topics"):
        yield topic["type"], {"theme": topic}


_LOADERS: dict[BuiltinProbe, Callable[[], Rows]] = {
    "tool_calling": _load_toolsets,
    "safety_agentic": _load_action_requests,
    "general_open_ended": _load_topics,
}
