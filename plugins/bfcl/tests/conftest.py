"""Fixtures: a host, and the upstream evaluation as the reference for verdicts."""

import importlib
import json
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import pytest_asyncio

import gym_host as gh


class UpstreamEvaluator:
    """The upstream loader and per-entry evaluation. It uses `eval`, but only on calls that these tests generate."""

    def __init__(self):
        self.runner = importlib.import_module("bfcl_eval.eval_checker.eval_runner")
        self.utils = importlib.import_module("bfcl_eval.utils")
        self.handler_utils = importlib.import_module("bfcl_eval.model_handler.utils")
        self.executor = importlib.import_module("bfcl_eval.eval_checker.multi_turn_eval.multi_turn_utils")
        self._handler = SimpleNamespace(
            decode_ast=lambda result, *_, **__: [{k: json.loads(v)} for call in result for k, v in call.items()],
            decode_execute=lambda result, **_: self.handler_utils.convert_to_function_call(result),
        )

    def load_entries(self, category):
        """Return `(entry, ground_truth)` pairs from the upstream loader."""
        entries = self.utils.load_dataset_entry(category, include_language_specific_hint=False)
        golds = [{}] * len(entries) if "relevance" in category else self.utils.load_ground_truth_entry(category)
        return [(entry, gold.get("ground_truth")) for entry, gold in zip(entries, golds, strict=True)]

    def get_error_type(self, category, entry, gold, turns):
        encoded_turns = [[{name: json.dumps(arguments)} for name, arguments in calls] for calls in turns]
        runner, common_arguments = self.runner, (self._handler, entry["id"])
        if "multi_turn" in category:
            steps = [[calls] if calls else [] for calls in encoded_turns]
            verdict = runner._evaluate_single_multi_turn_entry(
                *common_arguments, steps, gold, dict(entry), "m", category
            )
            self.reset_globals()
            return None if verdict["valid"] else verdict["error"]["error_type"]
        if "relevance" in category:
            return runner._evaluate_single_relevance_entry(
                *common_arguments, encoded_turns[0], entry, "m", category
            ).get("error_type")
        try:
            verdict = runner._evaluate_single_ast_entry(
                *common_arguments, encoded_turns[0], gold, entry, "m", category, runner.Language.PYTHON, 0
            )
        except AttributeError, OverflowError:
            return "type_error:unchecked"
        return verdict.get("error_type")

    def reset_globals(self):
        """Clear upstream's state: backend instances in globals, and mentions in a mutable default argument."""
        for name in [name for name in vars(self.executor) if name.endswith("_instance")]:
            delattr(self.executor, name)
        if posting := sys.modules.get("bfcl_eval.eval_checker.multi_turn_eval.func_source_code.posting_api"):
            posting.TwitterAPI.post_tweet.__defaults__ = ([], [])


@pytest.fixture(scope="session")
def upstream_evaluator(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BFCL_PROJECT_ROOT", str(tmp_path_factory.mktemp("bfcl")))
        parsers = [f"model_handler.parser.{kind}_parser" for kind in ("java", "js", "json", "xml")]
        bfcl_modules = [
            "constants.model_config",
            "eval_checker.eval_runner_helper",
            "model_handler.base_handler",
            *parsers,
        ]
        for name in ["dotenv", "filelock", "tenacity", "tqdm", *(f"bfcl_eval.{name}" for name in bfcl_modules)]:
            patch.setitem(sys.modules, name, MagicMock())
        yield UpstreamEvaluator()


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def host():
    async with gh.Host(["bfcl"]) as host:
        yield host


@pytest.fixture(scope="session")
def play_task(host):
    """Play a task, with a list of `(name, arguments)` for each turn, made in parallel. Returns the result."""

    async def play_task(task_id, *turns):
        episode = await host.open_episode(task_id=task_id)
        remaining_turns = iter(turns)
        while episode.state.result is None:
            items = [
                {
                    "type": "function_call",
                    "call_id": f"c{index}",
                    "name": name,
                    "arguments": _encode_arguments(arguments),
                }
                for index, (name, arguments) in enumerate(next(remaining_turns, []))
            ]
            if not items or (await episode.turn(items)).status == "waiting":
                await episode.turn("That is all.")
            assert episode.state.failure is None
        return episode.state.result

    return play_task


def _encode_arguments(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)
