"""The worker process that runs test code. It imports no host modules, so it starts quickly.

It has no database connection: each query is sent to the host, and has the same limits as the agent's SQL.
"""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Self

_GRACE_SECONDS = 5
_PARENT_POLL_INTERVAL_SECONDS = 0.25


class HostChannel:
    """The pipes to the host. Test output is discarded, since it may quote the ground truth."""

    def __init__(self) -> None:
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        devnull = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(devnull, descriptor)

    def exchange(self, message: object) -> Any:
        data = pickle.dumps(message)
        self._output.write(len(data).to_bytes(8) + data)
        self._output.flush()
        return pickle.load(self._input)

    def execute_queries(
        self, queries: str | Iterable[str], db_name: str = "", conn: Any = None, *_: Any, **__: Any
    ) -> Any:
        return self.exchange(("execute", _normalize_scripts(queries)))[:3]

    def ex_base(
        self, pred_sqls: Any, sol_sqls: Any, db_name: str = "", conn: Any = None, conditions: Any = None
    ) -> Any:
        return self.exchange(
            ("ex_base", _normalize_scripts(pred_sqls), _normalize_scripts(sol_sqls), dict(conditions or {}))
        )

    def rewrite(self, name: str, scripts: Iterable[str]) -> Any:
        return self.exchange((name, _normalize_scripts(scripts)))


class Connection:
    """The subset of a DB-API connection and cursor that tests use. Every statement is committed."""

    def __init__(self, host: HostChannel) -> None:
        self._host = host
        self._rows: Iterator[Any] = iter(())
        self.description: list[tuple[str]] | None = None

    def cursor(self) -> Connection:
        return Connection(self._host)

    def execute(self, query: str, parameters: Any = None) -> Self:
        rows, error, _, columns = self._host.exchange(
            ("execute", _normalize_scripts(_bind_parameters(query, parameters)))
        )
        if error is not None:
            raise RuntimeError(error)
        self._rows, self.description = iter(rows or ()), None if rows is None else [(name,) for name in columns]
        return self

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int = 1) -> list[Any]:
        return list(islice(self._rows, size))

    def fetchall(self) -> list[Any]:
        return list(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def __enter__(self) -> Self:
        return self

    def close(self, *exception: object) -> None:
        """Do nothing: the host owns the connection."""

    __exit__ = commit = rollback = close


def _bind_parameters(query: str, parameters: Any) -> str:
    if parameters is None:
        return query
    from psycopg.sql import quote

    if isinstance(parameters, dict):
        return query % {name: quote(value) for name, value in parameters.items()}
    return query % tuple(map(quote, parameters))


def _normalize_scripts(queries: str | Iterable[str]) -> list[str]:
    return [str(script) for script in ([queries] if isinstance(queries, str) else queries)]


def _run_test_case(host: HostChannel, source: str, arguments: tuple[Any, ...], submitted_rows: Any) -> str:
    global_names = {
        "execute_queries": host.execute_queries,
        "ex_base": host.ex_base,
        "pred_query_result": submitted_rows,
        **{name: partial(host.rewrite, name) for name in ("remove_comments", "remove_distinct", "remove_round")},
    }
    # As in the official service, the function does not see its source's other top-level names.
    local_names: dict[str, Any] = {}
    try:
        exec(source, global_names, local_names)
    except BaseException:
        return "broken"
    if not callable(local_names.get("test_case")):
        return "missing"
    try:
        local_names["test_case"](*arguments, Connection(host))
    except ImportError:
        return "broken"
    except BaseException:
        return "failed"
    return "passed"


def _exit_if_orphaned(host: int) -> None:
    """Exit when the parent dies, even during a test that never returns."""
    while os.getppid() == host:
        time.sleep(_PARENT_POLL_INTERVAL_SECONDS)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_exit_if_orphaned, args=[int(sys.argv[1])], daemon=True).start()
    host, outcome = HostChannel(), "ready"
    with suppress(EOFError, BrokenPipeError):
        while True:
            source, arguments, submitted_rows, timeout = host.exchange(outcome)
            # A fallback for a test that holds the GIL, which blocks the `_exit_if_orphaned` thread.
            signal.setitimer(signal.ITIMER_PROF, timeout + _GRACE_SECONDS)
            outcome = _run_test_case(host, source, arguments, submitted_rows)


if __name__ == "__main__":
    main()
