"""`judge`: a model decides whether the reply agrees with the gold answer."""

from gym_host import Grade, ModelClient, Turn, judge
from gym_host_qa.graders.base import Grader
from gym_host_qa.settings import QASettings
from gym_host_qa.tasks import QATask, format_gold

_MAX_TEXT_LENGTH = 8000
"""The judge reads this many characters of the reply and of the question, so its context cannot overflow."""
_CRITERION = """\
The answer comes to one final answer to the question below, and that means the same as the reference. Wording and \
working do not matter. An answer that offers several candidates, or none, does not meet this at all.

The question:
{}"""


class JudgeGrader(Grader):
    def __init__(self, task: QATask, settings: QASettings, client: ModelClient) -> None:
        super().__init__(task, settings)
        self._client = client

    async def grade(self, turn: Turn) -> Grade:
        """The reward is 0 or 1, because a judge gives a partial score to a reply that hedges."""
        if not (reply := turn.answer.strip()):
            return Grade(reward=0, **{"answered": False, "judge_score": 0})
        golds = [format_gold(gold) for gold in self.task.golds]
        reference = golds[0] if len(golds) == 1 else "\n- ".join(["Any one of these:", *golds])
        score = await judge(
            self._client, _CRITERION.format(_truncate_start(self.task.question)), _truncate_start(reply), reference
        )
        return Grade(reward=float(score > 0.5), **{"answered": True, "judge_score": score})


def _truncate_start(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else f"[...] {text[-_MAX_TEXT_LENGTH:]}"
