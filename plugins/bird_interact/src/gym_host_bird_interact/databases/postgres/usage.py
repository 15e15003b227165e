"""Resource usage of running SQL. A superuser reads it from the server's `/proc`, so the server may be remote."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from gym_host_bird_interact.databases.base import Row
from gym_host_bird_interact.databases.cpu_delay import POLL_INTERVAL_SECONDS, parse_cpu_delay

_ON_LINUX = "SELECT pg_read_file('/proc/self/status', 0, 4096, true) LIKE '%RssAnon%'"
# temp_file_limit applies per process, so only the files of a parallel query need to be summed.
_SAMPLE = r"""
    WITH process AS (
        SELECT pid, coalesce(leader_pid, pid) AS leader FROM pg_stat_get_activity(NULL)
        WHERE starts_with(pg_get_userbyid(usesysid), '{prefix}') AND state <> 'idle'
    ),
    query AS (
        SELECT leader, array_agg(pid::text) AS pids, 1024 * sum(substring(
            pg_read_file(format('/proc/%s/status', pid), 0, 4096, true) FROM 'RssAnon:\s*(\d+)'
        )::bigint) AS memory
        FROM process GROUP BY leader
    )
    SELECT leader, pg_read_file(format('/proc/%s/schedstat', leader), 0, 100, true), memory,
        CASE WHEN cardinality(pids) > 1 THEN (
            SELECT sum((pg_stat_file(concat_ws('/', 'base/pgsql_tmp', entry, part), true)).size)
            FROM pg_ls_dir('base/pgsql_tmp', true, false) AS entry LEFT JOIN LATERAL
                 pg_ls_dir(CASE WHEN entry LIKE '%fileset' THEN 'base/pgsql_tmp/' || entry END, true, false) AS part
                 ON true
            WHERE substring(entry FROM '\d+') = ANY (pids)
        ) END
    FROM query
"""


class Usage(NamedTuple):
    """The usage of one connection and its parallel workers. Unavailable values are 0."""

    cpu_delay: float = 0
    """Seconds that the backend has spent waiting for a CPU."""
    memory_bytes: int = 0
    temp_bytes: int = 0


class UsageMonitor:
    """Samples all of this worker's connections with one query, on demand."""

    def __init__(self, prefix: str, execute: Callable[[str], asyncio.Task[list[Row]]]) -> None:
        """`execute` must return no rows on failure."""
        self.is_available = False
        self._command = _SAMPLE.format(prefix=prefix)
        self._execute = execute
        self._sample: asyncio.Task[list[Row]] | None = None
        self._sampled_at = -math.inf

    async def start(self) -> None:
        self.is_available = await self._execute(_ON_LINUX) == [(True,)]

    async def get_usage(self, pid: int) -> Usage:
        if not self.is_available:
            return Usage()
        is_stale = monotonic() - self._sampled_at > POLL_INTERVAL_SECONDS / 2
        if self._sample is None or (self._sample.done() and is_stale):
            self._sample, self._sampled_at = self._execute(self._command), monotonic()
        for leader, schedstat, memory, temp in await asyncio.shield(self._sample):
            if leader == pid:
                return Usage(parse_cpu_delay(schedstat), int(memory or 0), int(temp or 0))
        return Usage()
