"""A download of the benchmark, merged with its ground truth."""

import logging
from pathlib import Path

from gym_host import ConfigurationError
from gym_host_bird_interact.data.database_docs import DatabaseDocs
from gym_host_bird_interact.data.files import read_lines, validate_row
from gym_host_bird_interact.data.records import GroundTruth, Record

logger = logging.getLogger(__name__)


SAMPLE = Path(__file__).parent.parent / "sample"
GROUND_TRUTH_HINT = (
    "ask the benchmark's authors for it by email, as https://github.com/bird-bench/BIRD-Interact explains, "
    "and give their file with --set ground_truth=FILE"
)
_TASK_FILES = ("bird_interact_data.jsonl", "mini_interact.jsonl")


class Dataset:
    """All task records, and the documentation of each database used by a task with ground truth."""

    def __init__(self, directory: Path, ground_truth: Path | None = None) -> None:
        self.directory = directory
        self.records = _read_rows_by_id(Record, _find_task_file(directory))
        if ground_truth is not None:
            self._merge(ground_truth)
        gradable_records = [record for record in self.records.values() if record.sol_sql]
        databases = sorted({record.selected_database for record in gradable_records})
        self.database_docs = {name: DatabaseDocs(directory / name) for name in databases}
        if missing_count := len(self.records) - len(gradable_records):
            logger.warning(
                "%d of %d tasks have no ground truth: %s.", missing_count, len(self.records), GROUND_TRUTH_HINT
            )

    @property
    def dump_directory(self) -> Path:
        return self.directory / "postgre_table_dumps"

    def find_sqlite_files(self) -> dict[str, Path]:
        """Return each database's file. The template is preferred, since the official runner modifies the other file."""
        if self.directory == SAMPLE:
            return {name: SAMPLE / name / f"{name}.sql" for name in self.database_docs}
        declared_paths = {record.selected_database: record.db_file_path for record in self.records.values()}
        files = {}
        for name in self.database_docs:
            candidates = (f"{name}/{name}_template.sqlite", declared_paths[name], f"{name}/{name}.sqlite")
            existing_paths = [
                self.directory / location
                for location in candidates
                if location and (self.directory / location).is_file()
            ]
            if not existing_paths:
                raise ConfigurationError(
                    f"{self.directory} has neither postgre_table_dumps/ nor {name}/{name}.sqlite: put the databases "
                    "there, or specify a server that has them with --set database_url=URL."
                )
            files[name] = existing_paths[0]
        return files

    def _merge(self, path: Path) -> None:
        truths = _read_rows_by_id(GroundTruth, path)
        if truths.keys().isdisjoint(self.records):
            raise ConfigurationError(
                f"{path} matches none of the tasks in {self.directory}: use the file sent for this set."
            )
        if not any(truth.sol_sql for truth in truths.values()):
            raise ConfigurationError(f"No row of {path} has a sol_sql: use the file that the benchmark's authors sent.")
        for name in truths.keys() & self.records.keys():
            self.records[name] = self.records[name].merge_ground_truth(truths[name])


def _find_task_file(directory: Path) -> Path:
    for name in _TASK_FILES:
        if (directory / name).is_file():
            return directory / name
    raise ConfigurationError(
        f"There is no {' or '.join(_TASK_FILES)} in {directory}: set data_dir to the directory that contains it."
    )


def _read_rows_by_id[RowT: (Record, GroundTruth)](model: type[RowT], path: Path) -> dict[str, RowT]:
    rows: dict[str, RowT] = {}
    for location, fields in read_lines(path):
        row = validate_row(model, fields, location)
        if rows.setdefault(row.instance_id, row) != row:
            raise ConfigurationError(f"{location} repeats the instance_id {row.instance_id!r}: keep one of the two.")
    if not rows:
        raise ConfigurationError(f"{path} contains no tasks: download it again.")
    return rows
