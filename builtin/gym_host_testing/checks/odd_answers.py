"""The check that the grader returns a grade for answers that are hard to parse. Such an answer may be correct."""

import itertools
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from gym_host.episodes.environment import ReferenceTurn
from gym_host.episodes.tasks import Task
from gym_host.models.items import Item
from gym_host.tools.records import Arguments
from gym_host.tools.specs import ToolResult
from gym_host_testing.checks.junk import build_junk_play
from gym_host_testing.checks.report import Finding
from gym_host_testing.checks.rewards import DO_NOT_RAISE_HINT
from gym_host_testing.checks.trials import Call, CheckContext, Play, do_nothing, intercept_calls

_VALUES = (
    *("dunno", "", "1.2.3", "1/0", "nan", "1e999", "9" * 5000, "²", "{", "[]", "null", "{}", '"dunno"'),
    *("-", ".", ",", "1,000", "0", "-1", "0.5", "Z", "不知道 🤷", "two\nlines"),
)
_WHOLE_ANSWERS = (" \n", "<think>1", "<think>1</think>", "</think>", "<answer>1", "\\boxed{1", "```json\n{", "[" * 5000)
_COMMON_FORMATS = "<answer>{0}</answer>\n\\boxed{{{0}}}\n```json\n{0}\n```\n#### {0}\nFinal answer: {0}\nAnswer: {0}"
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_WORD = re.compile(r'"[^"]*"|(?<![\w</\\])\w+')

_MIN_EPISODES = 40
_TIME_BUDGET = 3
_BOUNDARY_TURN_COUNT = 3
_INJECTED_TURN_COUNT = 3
_EXTRA_CALL_COUNT = 20


@dataclass(frozen=True, slots=True)
class _InjectionPoint:
    """A point in an episode at which the solution's `reference_answer` can be replaced."""

    task: Task
    description: str
    reference_answer: str
    build_play: Callable[[str], Play]
    is_solution: bool = True


class _CallLimitError(Exception):
    """Stops a solution that exceeds `max_calls` after an injected answer."""


async def check_malformed_answers(context: CheckContext) -> AsyncIterator[Finding]:
    points: list[_InjectionPoint] = []
    for task in context.opened_tasks:
        if context.idle_trials[task.task_id].failure is None and task.task_id not in context.junk_failure_ids:
            points += await _find_injection_points(context, task)
    if not points:
        yield Finding("every task already fails on an empty answer or on junk", level="skip")
    failed: set[str] = set()
    deadline = monotonic() + _TIME_BUDGET
    for count, (point, answer) in enumerate(_interleave_answers(points)):
        if count >= _MIN_EPISODES and monotonic() > deadline:
            return
        if (task_id := point.task.task_id) in failed:
            continue
        trial = await context.play(point.task, point.build_play(answer), is_solution=point.is_solution)
        if trial.failure is not None:
            failed.add(task_id)
            excerpt = repr(answer) if len(answer) <= 100 else f"{answer[:40]!r}... ({len(answer):,} characters)"
            yield Finding(
                f"task {task_id!r} fails on {excerpt} {point.description}: {trial.failure[:300]}", DO_NOT_RAISE_HINT
            )


def _interleave_answers(points: list[_InjectionPoint]) -> Iterator[tuple[_InjectionPoint, str]]:
    """Yield every pair of point and answer, ordered so that any prefix covers many of each."""
    answers = [_generate_answers(point.reference_answer) for point in points]
    for shift, number in itertools.product(range(len(points)), range(max(map(len, answers), default=0))):
        index = (shift + number) % len(points)
        if number < len(answers[index]):
            yield points[index], answers[index][number]


def _generate_answers(reference_answer: str) -> list[str]:
    """A grader often parses only what its pattern matched, so values are also embedded in `reference_answer`."""
    numbers = [match.span() for match in _NUMBER.finditer(reference_answer)]
    word_spans = [match.span() for match in _WORD.finditer(reference_answer)]
    in_format = [
        [reference_answer[:start] + value + reference_answer[end:] for value in _VALUES]
        for start, end in [*numbers[-1:], *word_spans[-1:], *numbers[:1]]
    ]
    forms = [*in_format[:1], [_COMMON_FORMATS.format(value) for value in _VALUES], _VALUES, *in_format[1:]]
    altered = [
        reference_answer[: len(reference_answer) // 2],
        reference_answer[:-1],
        f"{reference_answer}\n{reference_answer}",
        f"{reference_answer}.",
        f"<think>1</think>{reference_answer}",
    ]
    pairs = itertools.chain.from_iterable(zip(forms[0], _VALUES, strict=True))
    return list(dict.fromkeys(itertools.chain(pairs, _WHOLE_ANSWERS, altered, *forms)))


async def _find_injection_points(context: CheckContext, task: Task) -> list[_InjectionPoint]:
    solution, solved = context.get_solution(task), context.reference_trials.get(task.task_id)
    if solution is None or solved is None or solved.failure is not None:
        plays = {"as the answer": do_nothing} | (
            {"after junk calls": build_junk_play()} if context.tools[task.task_id] else {}
        )
        return [
            _InjectionPoint(task, description, "", _inject_in_every_turn(play), is_solution=False)
            for description, play in plays.items()
        ]
    answers, calls = await _record_solution(context, task, solution)
    max_calls = len(calls) + _EXTRA_CALL_COUNT
    turns = list(enumerate(answers))
    points = [
        _InjectionPoint(
            task,
            f"as the answer of solve() in turn {turn + 1}",
            reference_answer,
            _inject_from_turn(solution, turn, max_calls),
        )
        for turn, reference_answer in dict(turns[::-1][:_BOUNDARY_TURN_COUNT] + turns[:_BOUNDARY_TURN_COUNT]).items()
    ]
    for tool, arguments in calls[-1:]:
        for name, reference_answer in arguments.items() if isinstance(arguments, dict) else ():
            if isinstance(reference_answer, str):
                build_play = _inject_in_call(solution, len(calls), name, max_calls)
                points.append(
                    _InjectionPoint(task, f"as the argument {name} of tool {tool}", reference_answer, build_play)
                )
    return points


async def _record_solution(
    context: CheckContext, task: Task, solution: Play
) -> tuple[list[str], list[tuple[str, Arguments]]]:
    answers: list[str] = []
    calls: list[tuple[str, Arguments]] = []

    async def record_call(call: Call, name: str, arguments: Arguments) -> ToolResult:
        calls.append((name, arguments))
        return await call(name, arguments)

    async def play(turn: ReferenceTurn, tools: list[Item]) -> str:
        answer = await intercept_calls(solution, record_call)(turn, tools)
        answers.append("" if answer is None else str(answer))
        return answers[-1]

    await context.play(task, play, is_solution=True)
    return answers, calls


def _inject_in_every_turn(play: Play) -> Callable[[str], Play]:
    return lambda answer: _replace_answer(play, answer, lambda index: True)


def _inject_from_turn(solution: Play, first_turn: int, max_calls: int) -> Callable[[str], Play]:
    """For a few turns only, since an environment may ask until it gets the right answer."""
    turns = range(first_turn, first_turn + _INJECTED_TURN_COUNT)
    return lambda answer: _replace_answer(_guard_solution(solution, max_calls), answer, turns.__contains__)


def _inject_in_call(solution: Play, number: int, argument: str, max_calls: int) -> Callable[[str], Play]:
    return lambda answer: _guard_solution(solution, max_calls, {number: {argument: answer}})


def _replace_answer(play: Play, answer: str, in_turn: Callable[[int], bool]) -> Play:
    async def play_replaced(turn: ReferenceTurn, tools: list[Item]) -> str | None:
        original_answer = await play(turn, tools)
        return answer if in_turn(turn.index) else original_answer

    return play_replaced


def _guard_solution(solution: Play, max_calls: int, changes: dict[int, dict[str, str]] | None = None) -> Play:
    """The solution for one episode, with `changes` to the arguments of calls, by their number.

    Its exceptions are suppressed, since it was not written for the state after an injected answer.
    """
    numbers = itertools.count(1)

    async def call_with_changes(call: Call, name: str, arguments: Arguments) -> ToolResult:
        if (number := next(numbers)) > max_calls:
            raise _CallLimitError
        if changes and number in changes and isinstance(arguments, dict):
            arguments = {**arguments, **changes[number]}
        return await call(name, arguments)

    async def play(turn: ReferenceTurn, tools: list[Item]) -> str | None:
        with suppress(Exception):
            return await intercept_calls(solution, call_with_changes)(turn, tools)
        return None

    return play
