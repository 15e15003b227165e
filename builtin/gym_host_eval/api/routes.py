"""`POST /v1/environments/metrics`, `setup` and `task_digests` in `GET /v1/environments`, and redaction for `/run`."""

import asyncio
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict

from gym_host.errors import parse_request
from gym_host.runtime.catalog import LoadedEnvironment
from gym_host.server.app import Routes
from gym_host.server.json_io import build_json_response
from gym_host_eval.rollouts.fingerprints import compute_task_digests
from gym_host_eval.rollouts.provenance import collect_secrets, describe_setup
from gym_host_eval.statistics.summary import compute_environment_metrics, is_graded


class MetricsRequest(BaseModel):
    model_config = ConfigDict(defer_build=True)

    environment: str | None = None
    rollouts: list[dict[str, Any]]


class EnvironmentsQuery(BaseModel):
    model_config = ConfigDict(defer_build=True)

    task_digests: bool = False


def add_routes(routes: Routes) -> None:
    runtime = routes.runtime
    routes.references.append("gym_host_eval.api.reference")
    for loaded in runtime.catalog:  # caches the source digests, before the files can differ from the imported code
        describe_setup(runtime, loaded)

    async def describe_environment(loaded: LoadedEnvironment, query: Mapping[str, str]) -> dict[str, Any]:
        fields: dict[str, Any] = {"setup": describe_setup(runtime, loaded)}
        if parse_request(EnvironmentsQuery, dict(query)).task_digests:
            fields["task_digests"] = await asyncio.to_thread(compute_task_digests, loaded)
        return fields

    routes.environment_describers.append(describe_environment)
    routes.outcome_redactors.append(collect_secrets(runtime).redact_outcome)

    @routes.post("/v1/environments/metrics", MetricsRequest)
    async def environment_metrics(request: Request, body: dict[str, Any]) -> Response:
        """Compute the environment's own metrics over the graded ones of these rollouts."""
        parsed = parse_request(MetricsRequest, body)
        environment = runtime.catalog.select_environment(parsed.environment).environment
        graded = list(filter(is_graded, parsed.rollouts))
        return build_json_response(
            {"metrics": await asyncio.to_thread(compute_environment_metrics, environment, graded)}
        )
