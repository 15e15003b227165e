"""The viewer's page and the routes that it reads, behind the same guard as a host. The routes are not public."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Response
from pydantic import BaseModel, Field

from gym_host.episodes.attachments import encode_content, get_attachments
from gym_host.errors import ConfigurationError, HostError
from gym_host.server.app import create_app
from gym_host.server.asgi import App
from gym_host.server.guard import Guard
from gym_host.server.json_io import build_json_response
from gym_host.server.options import ServerOptions
from gym_host_eval.rollouts.attachments import AttachmentError, read_attachment
from gym_host_eval.rollouts.reader import parse_rollout
from gym_host_eval.viewer.agent_calls import list_agent_calls
from gym_host_eval.viewer.files import Files, Side
from gym_host_eval.viewer.suite import Suite
from gym_host_eval.viewer.table import Selection
from gym_host_eval.viewer.tasks import TaskSelection, select_tasks
from gym_host_web.pages import add_pages

_MAX_LISTED_REPEATS = 128


class _RolloutReference(BaseModel):
    """A task, or one of its rollouts. Unlike a row index, it stays valid after a rewrite of the file."""

    env: str | None = None
    id: str = ""
    repeat: int | None = None
    nth: int = Field(0, ge=0, description="The occurrence, if the file has this repeat more than once.")
    file: Side = "a"
    model: str = ""
    run: str = Field("", description="The run, if a suite is shown.")


class _AttachmentReference(_RolloutReference):
    index: int = Field(0, ge=0, description="The index in the rollout's `attached_files`.")


class _Page(_RolloutReference):
    offset: int | None = Field(None, ge=0, description="By default, the offset of the page with the referenced row.")
    limit: int = Field(50, ge=1, le=1000)

    def paginate[Row](
        self, rows: Sequence[Row], selected_row: Row | None, serialize_row: Callable[[Row], Any]
    ) -> dict[str, Any]:
        """Return the page, its adjacent rows, and `selected_row`, which need not be in `rows`."""
        selected_index = rows.index(selected_row) if selected_row is not None and selected_row in rows else 0
        last = max(len(rows) - 1, 0) // self.limit * self.limit
        start = selected_index // self.limit * self.limit if self.offset is None else min(self.offset, last)
        end = start + self.limit
        return {
            "rows": [*map(serialize_row, rows[start:end])],
            "offset": start,
            "total": len(rows),
            "before": serialize_row(rows[start - 1]) if start else None,
            "after": serialize_row(rows[end]) if end < len(rows) else None,
            "named": None if selected_row is None else serialize_row(selected_row),
        }


class _RolloutsPage(Selection, _Page):
    row: int | None = Field(None, ge=0, description="The rollout's index in the file.")
    text: str = Field("", max_length=1000, description="Text to find in transcripts. Each request continues the scan.")


class _TasksPage(TaskSelection, _Page):
    pass


def create_viewer_app(source: Files | Suite, options: ServerOptions) -> App:
    return Guard(options, _create_routes(source), open_routes=("", "ui"))


def _find_row(files: Files, name: _RolloutReference) -> int | None:
    table = files.get_index(name.file).table
    return None if name.env is None else table.find_row(name.env, name.id, name.repeat, name.nth)


def _read_rollout(files: Files, name: _RolloutReference) -> bytes:
    if (row := _find_row(files, name)) is None:
        raise HostError(404, "The file no longer has this rollout; refresh.")
    return files.get_index(name.file).read_rollout(row)


def _list_rollouts(files: Files, page: _RolloutsPage) -> dict[str, Any]:
    index = files.get_index(page.file)
    search = index.advance_search(page.text) if page.text else None
    selection = Selection(**page.model_dump(include=set(Selection.model_fields)))
    selected_row = page.row if page.row is not None and page.row < len(index.table) else _find_row(files, page)
    if search is None:
        return page.paginate(index.table.select(selection), selected_row, index.get_row)
    rows = index.table.select(selection, search.snippets)
    return {
        **page.paginate(rows, selected_row, lambda row: {**index.get_row(row), "snippet": search.snippets.get(row)}),
        "search": {"scanned": search.scanned_count, "total": len(index.table)},
    }


def _create_routes(source: Files | Suite) -> FastAPI:
    app = create_app("gym-host view")
    add_pages(app, {"/": Path(__file__).with_name("page")})
    index_lock = asyncio.Lock()  # a refresh changes an index from a thread

    async def read_suite[T](read: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(read)
        except ConfigurationError as error:
            raise HostError(409, f"The suite cannot be read, since {error}") from None

    @asynccontextmanager
    async def lock_files(run: str) -> AsyncIterator[Files]:
        async with index_lock:
            yield source if isinstance(source, Files) else await read_suite(lambda: source.open_run(run))

    @app.get("/v1/report")
    async def get_report() -> Response:
        """Return the suite's report, or null if files are shown."""
        async with index_lock:
            report = await read_suite(source.read_report) if isinstance(source, Suite) else None
            return build_json_response({"report": report})

    @app.get("/v1/overview")
    async def get_overview(file: Side = "a", run: str = "") -> Response:
        async with lock_files(run) as files:
            problem = await asyncio.to_thread(files.refresh, file)
            file_overview = await asyncio.to_thread(files.get_index(file).build_overview)
            return build_json_response({**file_overview, "problem": problem, "sides": files.sides})

    @app.get("/v1/rollouts")
    async def list_rollouts(page: Annotated[_RolloutsPage, Query()]) -> Response:
        async with lock_files(page.run) as files:
            return build_json_response(await asyncio.to_thread(_list_rollouts, files, page))

    @app.get("/v1/rollouts/{row}")
    async def get_rollout_by_row(row: int, file: Side = "a", run: str = "") -> Response:
        async with lock_files(run) as files:
            return build_json_response(files.get_index(file).read_rollout(row))

    @app.get("/v1/rollout")
    async def get_rollout(name: Annotated[_RolloutReference, Query()]) -> Response:
        async with lock_files(name.run) as files:
            return build_json_response(_read_rollout(files, name))

    @app.get("/v1/agent-calls")
    async def get_agent_calls(name: Annotated[_RolloutReference, Query()]) -> Response:
        async with lock_files(name.run) as files:
            calls = list_agent_calls(parse_rollout(_read_rollout(files, name)) or {})
            return build_json_response({"calls": [call._asdict() for call in calls]})

    @app.get("/v1/attachment")
    async def get_attachment(name: Annotated[_AttachmentReference, Query()]) -> Response:
        """Return the content in JSON, so that a browser never renders or runs an agent's file."""
        async with lock_files(name.run) as files:
            path = files.get_index(name.file).path
            entries = get_attachments(parse_rollout(_read_rollout(files, name)) or {})
        if name.index >= len(entries):
            raise HostError(404, f"The rollout has {len(entries)} attached files, and none at that index.")
        try:
            data = await asyncio.to_thread(read_attachment, path, entries[name.index])
        except AttachmentError as error:
            raise HostError(404, f"{error}.") from None
        return build_json_response(encode_content(data))

    @app.get("/v1/tasks")
    async def list_tasks(page: Annotated[_TasksPage, Query()]) -> Response:
        async with lock_files(page.run) as files:
            rows = files.get_tasks(page.model)
            selected_row = next(
                (row for row in rows if row["task_id"] == page.id and row["environment"] == page.env), None
            )
            return build_json_response(page.paginate(select_tasks(rows, page), selected_row, dict))

    @app.get("/v1/repeats")
    async def list_repeats(name: Annotated[_RolloutReference, Query()]) -> Response:
        """Return the task's first repeats, and the one that `name` references."""
        async with lock_files(name.run) as files:
            index, referenced_row = files.get_index(name.file), _find_row(files, name)
            rows = index.table.find_repeats(name.env or "", name.id, name.model)
            listed = [row for rank, row in enumerate(rows) if rank < _MAX_LISTED_REPEATS or row == referenced_row]
            return build_json_response({"rows": [*map(index.get_row, listed)], "total": len(rows)})

    @app.get("/v1/comparison")
    async def get_comparison(run: str = "") -> Response:
        async with lock_files(run) as files:
            return build_json_response(files.get_comparison().report())

    return app
