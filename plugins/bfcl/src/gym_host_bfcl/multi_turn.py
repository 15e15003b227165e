"""Multi-turn episodes. After each turn, backend state and outputs are compared with those of the gold calls."""

from gym_host import Agent, Grade, ServedTools, TaskToolset, Turn
from gym_host_bfcl import upstream
from gym_host_bfcl.backends import Backends, parse_call
from gym_host_bfcl.definitions import get_backend_specs
from gym_host_bfcl.tasks import BFCLTask


class MultiTurn:
    """One episode, with separate backends for the agent's calls and the gold calls."""

    def __init__(self, task: BFCLTask) -> None:
        self._task = task
        backend_arguments = task.involved_classes, task.initial_config, "long_context" in task.category
        self._agent_backends, self._gold_backends = Backends(*backend_arguments), Backends(*backend_arguments)
        self._prompts = upstream.load_module("constants.default_prompts")
        delayed_names = [name for names in task.missed_function.values() for name in names]
        self.toolset = TaskToolset(
            get_backend_specs(task.involved_classes, delayed_names), self._agent_backends.call, validate=False
        )
        self.max_steps: int = (self._prompts.MAXIMUM_STEP_LIMIT + 1) * len(task.ground_truth)

    async def play(self, agent: Agent, served: ServedTools) -> Grade:
        """Run every turn, as upstream does. The first failed turn determines the grade."""
        task, error, failed_turn = self._task, None, None
        names = {spec.name for spec in self.toolset.specs()}
        agent.expect_turns(1 + len(task.later_turns))
        for index, messages in enumerate([task.opening_input(), *task.later_turns]):
            served.hide(
                name
                for turn_index, delayed_names in task.missed_function.items()
                if int(turn_index) > index
                for name in names & {*delayed_names}
            )
            turn = await agent.respond(messages or self._prompts.DEFAULT_USER_PROMPT_FOR_ADDITIONAL_FUNCTION_FC)
            if error is None and (error := await self._get_error_type(index, turn)):
                failed_turn = str(index + 1)  # as text, so that the summary does not average it
            if turn.stopped:
                break
        return Grade(reward=error is None, error_type=error, failed_turn=failed_turn)

    async def _get_error_type(self, index: int, turn: Turn) -> str | None:
        is_last = index == len(self._task.later_turns)
        if turn.stopped and not (is_last and turn.output and turn.stop_reason != "context_length_exceeded"):
            return "multi_turn:force_terminated"
        if not (gold := self._task.ground_truth[index]):
            return None
        if not turn.calls and not any(item.get("type") == "function_call" for item in turn.output):
            return "multi_turn:empty_turn_model_response"
        calls = [parse_call(self._task.involved_classes, source) for source in gold]
        expected = [(await self._gold_backends.call(*call)).output for call in calls]
        checker = upstream.load_module("eval_checker.multi_turn_eval.multi_turn_checker")
        verdict = checker.state_checker(self._agent_backends.instances, self._gold_backends.instances)
        if verdict["valid"]:
            verdict = checker.response_checker(self._agent_backends.outputs, expected, index)
        return None if verdict["valid"] else str(verdict["error_type"])
