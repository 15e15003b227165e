"""The one or two files that the viewer shows, and their comparison."""

from collections.abc import Sequence
from typing import Literal

from gym_host.errors import ConfigurationError, HostError
from gym_host_eval.statistics.comparison import Comparison
from gym_host_eval.viewer.index import FollowedFile, Index
from gym_host_eval.viewer.tasks import TaskRow, build_pair_row, iter_task_rows

Side = Literal["a", "b"]


class Files:
    """Raises `ConfigurationError` for two files that share no task, unless one is still empty."""

    def __init__(self, files: Sequence[FollowedFile]) -> None:
        self._files = dict(zip("ab", files, strict=False))
        is_comparable = len(files) > 1 and all(file.index.table for file in files)
        self._comparison = self._compare() if is_comparable else None
        self._tasks: tuple[str, list[TaskRow]] | None = None
        """The model and the rows of the most recent request."""

    @property
    def sides(self) -> list[str]:
        return list(self._files)

    def get_index(self, side: str) -> Index:
        if side not in self._files:
            raise HostError(404, "Only one file is shown; gym-host view A B shows two.")
        return self._files[side].index

    def refresh(self, side: Side) -> str | None:
        """Reload the file. If it is no longer readable, keep the previous index and return the error message."""
        index = self.get_index(side)
        row_count = len(index.table)
        try:
            self._files[side].refresh()
        except ConfigurationError as error:
            return str(error)
        if self.get_index(side) is not index or len(index.table) != row_count:
            self._comparison = self._tasks = None
        return None

    def get_comparison(self) -> Comparison:
        for index in map(self.get_index, self.sides):
            if not index.table:
                raise HostError(409, f"{index.path.name} has no rollouts yet. The comparison appears once it has.")
        try:
            self._comparison = self._comparison or self._compare()
        except ConfigurationError as error:
            raise HostError(409, f"The files cannot be compared, since {error}") from None
        return self._comparison

    def get_tasks(self, model: str) -> list[TaskRow]:
        """Return the task rows of `model`. With two files, `model` is ignored."""
        if self._tasks is None or self._tasks[0] != model:
            if len(self._files) > 1:
                self._tasks = model, [*map(build_pair_row, self.get_comparison().pairs)]
            else:
                self._tasks = model, [*iter_task_rows(self.get_index("a").scores.get_run(model))]
        return self._tasks[1]

    def _compare(self) -> Comparison:
        a, b = self.get_index("a"), self.get_index("b")
        return Comparison(a.scores.combined, b.scores.combined, (str(a.path), str(b.path)))
