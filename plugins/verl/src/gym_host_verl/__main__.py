"""Writes a host's tasks as a Parquet file for verl's `data.train_files`."""

import argparse
import asyncio
from urllib.parse import urlencode

import pyarrow
import pyarrow.parquet

from gym_host_verl.client import EpisodeFailedError, HostClient, Json


async def fetch_rows(url: str, environment: str | None = None) -> list[Json]:
    """Return one dataset row per task."""
    tasks: list[Json] = []
    query: Json = {"offset": 0, "limit": 1000} | ({"environment": environment} if environment else {})
    async with HostClient(url) as client:
        while query["offset"] is not None:
            page = await client.request("GET", f"/v1/tasks?{urlencode(query)}")
            tasks += page["tasks"]
            query["offset"] = page["next_offset"]
    return [
        {
            "agent_name": "gym_host",
            "data_source": task["environment"],
            "prompt": [{"role": "user", "content": "The host supplies the prompt."}],
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": index, "environment": task["environment"], "task_id": task["task_id"]},
        }
        for index, task in enumerate(tasks)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gym_host_verl", description=__doc__)
    parser.add_argument("url", help="the host's address")
    parser.add_argument("output", help="the .parquet file to write")
    parser.add_argument("--environment", help="only this environment's tasks")
    arguments = parser.parse_args()
    try:
        if not (rows := asyncio.run(fetch_rows(arguments.url, arguments.environment))):
            parser.error(f"{arguments.url} has no tasks")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), arguments.output)
    except (EpisodeFailedError, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
