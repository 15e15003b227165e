"""Evaluation: runs many episodes into a rollouts file, and summarizes, replays and exports it."""

from gym_host.declarations import declaration


@declaration
def gym_commands() -> dict[str, str]:
    return {
        "eval": "gym_host_eval.cli.eval:evaluate",
        "summary": "gym_host_eval.cli.summary:summary",
        "compare": "gym_host_eval.cli.compare:compare",
        "suite": "gym_host_eval.cli.suite:run_suite_file",
        "report": "gym_host_eval.cli.report:print_report",
        "view": "gym_host_eval.cli.view:view",
        "replay": "gym_host_eval.cli.replay:replay",
        "export": "gym_host_eval.cli.export:export",
    }


@declaration
def gym_config_keys() -> list[str]:
    from gym_host_eval.runner.plan import EvalOptions
    from gym_host_eval.statistics.options import SummaryOptions

    return [*EvalOptions.model_fields, *SummaryOptions.model_fields]


@declaration
def gym_common_options() -> list[str]:
    return ["output", "repeats", "concurrency"]
