"""`check` finds a grader that raises on an odd answer, wherever the answer is parsed."""

import json
import math
import re
from fractions import Fraction

import pytest
from pydantic import BaseModel

from gym_host import Grade, TypedToolset, episode_tool
from gym_host.testing import check_plugin
from gym_host_testing.checks import odd_answers
from helpers.environments import define_environment


class EntryArguments(BaseModel):
    text: str


class FormTools:
    text = None

    @episode_tool
    async def enter(self, arguments: EntryArguments) -> None:
        """Fill in the form."""
        self.text = arguments.text


@pytest.fixture(autouse=True)
def disable_time_budget(monkeypatch):
    monkeypatch.setattr(odd_answers, "_TIME_BUDGET", math.inf)


def make_graded_environment(grade, *reference_answers, entry="go", has_solution=True, **members):
    """`grade(answers, entry)` is the reward. The solution enters `entry`, and gives one reference answer per turn."""

    async def run(self, request, cleanup):
        form = FormTools()
        agent = await self.seed_agent(request, await self.serve_tools(request, TypedToolset(form), cleanup), cleanup)
        answers = [(await agent.respond("Go on.")).text for _ in reference_answers]
        return Grade(reward=bool(grade(answers, form.text)))

    async def solve(self, task, turn):
        await turn.call("enter", {"text": entry})
        return reference_answers[turn.index]

    return define_environment(run, **({"solve": solve} if has_solution else {}), **members)


def get_failure_report(plugin):
    with pytest.raises(AssertionError) as raised:
        check_plugin([plugin])
    assert re.findall(r"^FAIL  \w+: (.*)", str(raised.value), re.MULTILINE) == ["odd answers are graded"]
    return str(raised.value)


def make_pattern_grader(pattern, parse):
    return lambda answers, entry: (match := re.search(pattern, answers[-1])) and parse(match[1]) == 42


def suppress_value_error(parse):
    def parse_or_none(text):
        try:
            return parse(text)
        except ValueError:
            return None

    return parse_or_none


def test_parse_error_after_correct_calls_is_reported():
    report = get_failure_report(
        make_graded_environment(lambda answers, entry: entry == "go" and float(answers[0]) == 42, "42")
    )
    assert "fails on 'dunno' as the answer of solve() in turn 1: ValueError" in report


def test_parse_error_in_later_turn_is_reported():
    plugin = make_graded_environment(
        lambda answers, entry: answers[:2] == ["a", "b"] and int(answers[2]) == 42, "a", "b", "42"
    )
    assert "in turn 3" in get_failure_report(plugin)


def test_parse_error_in_tool_argument_is_reported():
    plugin = make_graded_environment(
        lambda _, entry: make_pattern_grader(r"x=(.*)", int)([entry or ""], None), "Done.", entry="x=42"
    )
    assert "as the argument text of tool enter" in get_failure_report(plugin)


@pytest.mark.parametrize(
    ("pattern", "parse", "reference_answers", "message"),
    [
        (r"Total=([\d.]+)", float, "Total=42", "'Total=1.2.3'"),
        (r"(\d+(/\d+)?)", suppress_value_error(Fraction), "84/2", "ZeroDivisionError"),
        (r"(.+)", suppress_value_error(lambda text: round(float(text))), "42", "OverflowError"),
        (r"(\d+)", int, "It is 42.", "characters)"),
        (r"^(.{1,9})$", lambda text: text.isdigit() and int(text), "42", "'²'"),
        (r"(.+)", suppress_value_error(lambda text: json.loads(text)["n"]), '{"n": 42}', "Error"),
        (r"(\{.*\})", suppress_value_error(lambda text: json.loads(text).get("n", 0) + 0), '{"n": 42}', "TypeError"),
        (r"Pick (\w+)", {"B": 42}.__getitem__, "Pick B", "KeyError"),
        (r"(<r>.*)", lambda text: len(text[: text.index("</r>")]) + 37, "<r>ab</r>", "ValueError"),
        (r"(.+)", lambda text: len(text.split("</think>")[-1].split()[0]) + 40, "ab", "IndexError"),
    ],
)
def test_parse_error_behind_pattern_match_is_reported(pattern, parse, reference_answers, message):
    assert message in get_failure_report(
        make_graded_environment(make_pattern_grader(pattern, parse), reference_answers)
    )


@pytest.mark.parametrize("pattern", [r"\\boxed\{(.*?)\}", "<answer>(.*)</answer>", "#### (.*)", "(?i)answer: (.*)"])
def test_common_answer_formats_are_tried_without_solution(pattern):
    assert "dunno" in get_failure_report(
        make_graded_environment(make_pattern_grader(pattern, float), "", has_solution=False)
    )


def test_likeliest_answers_are_tried_within_time_budget(monkeypatch):
    monkeypatch.setattr(odd_answers, "_TIME_BUDGET", 0)
    rows = [{"prompt": str(number)} for number in range(3)]
    assert "characters)" in get_failure_report(
        make_graded_environment(make_pattern_grader(r"Total=(\d+)", int), "Total=42", rows=rows)
    )


def test_rewarded_odd_answer_is_not_reported():
    assert "FAIL" not in check_plugin(
        [make_graded_environment(lambda answers, entry: answers[0] in ("42", "nan", "0"), "42")]
    )


def test_solution_looping_after_odd_answer_is_not_reported():
    async def run(self, request, cleanup):
        agent = await self.seed_agent(
            request, await self.serve_tools(request, TypedToolset(FormTools()), cleanup), cleanup
        )
        first = await agent.respond("1")
        return Grade(reward=(await agent.respond("2" if first.text == "1" else "Wrong.")).text == "2")

    async def solve(self, task, turn):
        while not turn.text.isdigit():
            await turn.call("enter", {"text": "again"})
        return turn.text

    assert "FAIL" not in check_plugin([define_environment(run, solve=solve)])
