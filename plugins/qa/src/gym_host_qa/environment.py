"""The environment: ask the question, and grade the reply."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from itertools import chain, islice

from gym_host import Cleanup, ConfigurationError, Environment, EpisodeRequest, Grade, ReferenceTurn
from gym_host_qa.detection import TaskProfile, is_grader_applicable
from gym_host_qa.graders.base import Grader
from gym_host_qa.graders.choice import ChoiceGrader
from gym_host_qa.graders.exact import ExactGrader
from gym_host_qa.graders.judged import JudgeGrader
from gym_host_qa.graders.number import NumberGrader
from gym_host_qa.settings import QASettings
from gym_host_qa.tasks import QATask

_RULE_GRADERS: dict[str, type[Grader]] = {"exact": ExactGrader, "number": NumberGrader, "choice": ChoiceGrader}
_SAMPLES = (
    ("eggs", "A box holds 12 eggs. How many eggs are in 7 boxes?", "84", ["19", "74", "84", "96"]),
    ("minutes", "How many minutes are in two and a half hours?", "150", ["150", "125", "230", "250"]),
    ("cold", "It is 5 degrees, and gets 12 degrees colder. How many degrees is it then?", "-7", ["17", "-7", "-17"]),
)


class QAEnvironment(Environment[QATask]):
    """Answer a question. The reward is 1 if the final answer agrees with the task's `answer`."""

    name = "qa"
    Settings = QASettings
    settings: QASettings
    _is_grader_detected = False

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        if self.settings.grader == "math":
            _import_math_grader()
        yield

    def tasks(self) -> Iterator[dict[str, object]]:
        for task_id, prompt, answer, choices in _SAMPLES:
            row: dict[str, object] = {"task_id": task_id, "prompt": prompt, "answer": answer}
            yield row | {"choices": choices} if self.settings.grader == "choice" else row

    def resolve_settings(self, tasks: Iterable[QATask]) -> dict[str, str]:
        if self.settings.grader not in ("auto", "choice"):
            return {}
        remaining_tasks = iter(tasks)
        first_tasks = list(islice(remaining_tasks, len(_SAMPLES) + 1))
        if not first_tasks:
            return {}  # the host reports the empty source
        if [(task.task_id, task.prompt) for task in first_tasks] == [sample[:2] for sample in _SAMPLES]:
            return {}  # the samples must not decide for the tasks that are posted to /run
        profile, resolved = TaskProfile(chain(first_tasks, remaining_tasks)), {}
        if self.settings.grader == "auto":
            resolved["grader"], self._is_grader_detected = profile.get_grader(), True
        if resolved.get("grader", self.settings.grader) == "choice":
            profile.check_options()
            if self.settings.gold == "auto":
                resolved["gold"] = profile.get_gold_format()
        return resolved

    async def run(self, request: EpisodeRequest[QATask], cleanup: Cleanup) -> Grade:
        task, settings = request.task, self.settings
        is_judged = settings.grader == "judge"
        grader = JudgeGrader(task, settings, request.model("judge")) if is_judged else self._build_rule_grader(task)
        await grader.prepare()
        instruction = grader.instruction if settings.instruction is None else settings.instruction
        agent = await self.seed_agent(request, None, cleanup)
        turn = await agent.respond(task.build_input("\n\n".join(filter(None, (grader.options_text, instruction)))))
        return await grader.grade(turn)

    async def solve(self, task: QATask, turn: ReferenceTurn) -> str:
        grader = self._build_rule_grader(task)
        await grader.prepare()
        return grader.get_solution()

    def _build_rule_grader(self, task: QATask) -> Grader:
        """Return the grader of `task`. For `judge` this is `exact`, whose solution is the gold answer."""
        name: str = self.settings.grader
        if name == "math":
            return _import_math_grader()(task, self.settings)
        if name == "auto" or (self._is_grader_detected and not is_grader_applicable(task, name)):
            name = TaskProfile([task]).get_grader()
        return _RULE_GRADERS.get(name, ExactGrader)(task, self.settings)


def _import_math_grader() -> type[Grader]:
    try:
        from gym_host_qa.graders.math import MathGrader
    except ImportError as error:
        hint = "install the qa plugin with its extra, as in pip install './plugins/qa[math]'."
        raise ConfigurationError(f"grader=math needs math-verify ({error}); {hint}") from None
    return MathGrader
