"""Task search by id and text, and one-line task previews."""

import re
from collections.abc import Collection, Iterator, Mapping

from pydantic import BaseModel

from gym_host.episodes.tasks import Task
from gym_host.models.items import get_last_text

_PREVIEW_LENGTH = 200
_CONTEXT_LENGTH = 30
_QUESTION_FIELD = re.compile("question|query|problem|instruction|request", re.IGNORECASE)


def find_matching_tasks(tasks: Collection[Task], search: str) -> Collection[Task]:
    """Return the tasks that contain every word, ignoring case. Exact id matches sort first, then partial ones."""
    if not (words := search.casefold().split()):
        return tasks
    query = search.strip().casefold()
    matches = (task for task in tasks if all(map("\n".join(_iter_texts(task)).casefold().__contains__, words)))
    return sorted(matches, key=lambda task: (task.task_id.casefold() != query, query not in task.task_id.casefold()))


def build_preview(task: Task, search: str = "") -> str:
    """Return a one-line excerpt of the prompt: from its start, or from just before the first word of `search`."""
    text = get_last_text(Task.opening_input(task), "user") or _guess_question(task)
    match = re.search(re.escape(search.split()[0]), text, re.IGNORECASE) if search.strip() else None
    start = match.start() - _CONTEXT_LENGTH if match and match.start() > 2 * _CONTEXT_LENGTH else 0
    excerpt = " ".join(text[start : start + _PREVIEW_LENGTH].split())
    return ("…" if start else "") + excerpt + ("…" if len(text) > start + _PREVIEW_LENGTH else "")


def _guess_question(task: Task) -> str:
    """For a task without a prompt, return the longest text field, preferring names that match `_QUESTION_FIELD`."""
    texts = {name: value for name, value in task if _is_text(value) and value != task.task_id}
    return max(
        [text for name, text in texts.items() if _QUESTION_FIELD.search(name)] or texts.values(), key=len, default=""
    )


def _iter_texts(value: object) -> Iterator[str]:
    if isinstance(value, BaseModel):
        value = [*vars(value).values(), value.model_extra]
    elif isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        for part in value:
            if _is_text(part):
                yield part
            elif part is not None:
                yield from _iter_texts(part)


def _is_text(value: object) -> bool:
    """Data URLs are excluded, since any short word occurs in their base64."""
    return isinstance(value, str) and not (value.startswith("data:") and ";base64," in value[:100])
