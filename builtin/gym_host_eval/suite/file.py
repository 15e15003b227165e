"""Reads and validates a suite file, and expands it into one run for each model and benchmark."""

import glob
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gym_host.cli.options import build_from_config, parse_config, read_toml
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.declarations import get_option_hooks
from gym_host.errors import ConfigurationError, suggest
from gym_host.models.roles import Roles
from gym_host.models.settings import DEFAULT_KEY_VARIABLE, get_default_url
from gym_host.plugins.discovery import find_installed_plugins, normalize_name, select_entry_point
from gym_host.plugins.loading import load_plugins
from gym_host.plugins.manager import PluginManager
from gym_host.plugins.settings import PluginSettings
from gym_host.runtime.runtime import Setup
from gym_host_eval.runner.plan import EvalOptions
from gym_host_eval.statistics.options import SummaryOptions
from gym_host_eval.suite.layout import RunName, encode_name

log = logging.getLogger(__name__)

_Table = dict[str, Any]

_OPTION_MODELS = (SelectionOptions, EvalOptions, SummaryOptions)
_KEYS = {"url", "config"}.union(*(model.model_fields for model in _OPTION_MODELS))
_MERGED_TABLES = ("map", "set", "role", "sampling")
_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class SuiteRun:
    """The arguments of one `eval`."""

    name: RunName
    setup: Setup
    options: EvalOptions
    summary_options: SummaryOptions
    url: str | None


@dataclass(frozen=True)
class Suite:
    path: Path
    runs: list[SuiteRun]
    """Ordered by model, and then by benchmark."""
    executor_tables: dict[str, _Table]


def read_suite(path: Path, executor_names: Collection[str] = ()) -> Suite:
    """Raises `ConfigurationError` for any error in the file. A table named in `executor_names` is not validated."""
    table = read_toml(path)
    executor_tables = {name: table.pop(name) for name in executor_names if isinstance(table.get(name), dict)}
    benchmarks = table.pop("benchmark", None)
    if not (benchmarks and isinstance(benchmarks, list) and all(isinstance(entry, dict) for entry in benchmarks)):
        raise ConfigurationError(f"{path} needs a [[benchmark]] table, in double brackets, for each benchmark.")
    with _locate_errors(path, "the top level"):
        defaults = _parse_table(table, path)
    runs: list[SuiteRun] = []
    for number, entry in enumerate(benchmarks, start=1):
        name = entry.pop("name", None)
        with _locate_errors(path, f"benchmark {name or number!r}"):
            _check_name(name)
            config = _merge_configs(defaults, _parse_table(entry, path))
            models = list(_iter_models(config, path))
        for model, model_config in models:
            with _locate_errors(path, f"benchmark {name!r} for {model!r}"):
                runs.append(_build_run(RunName(model, name), model_config))
    model_names = list(dict.fromkeys(run.name.model for run in runs))
    _check_distinct(path, (run.name for run in runs))
    _check_distinct(path, model_names)
    _check_plugins(path, runs)
    runs = _restrict_default_key(runs)
    return Suite(path, sorted(runs, key=lambda run: model_names.index(run.name.model)), executor_tables)


@contextmanager
def _locate_errors(path: Path, location: str) -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        message = str(error).removeprefix(f"in {path}, ").replace(f"{path} has", "it has", 1)
        raise ConfigurationError(f"in {path}, {location}: {message}") from None


def _parse_table(table: _Table, path: Path) -> _Table:
    """Return the keys that `table` sets, over those of its `config` file, with paths resolved."""
    for key in table.keys() & {"output", "json"}:
        raise ConfigurationError(f"{key} applies to the whole suite; give --{key} on the command line.")
    for key in table.keys() & {"url", "config"}:
        if not isinstance(table[key], str):
            raise ConfigurationError(f"{key} must be a string.")
    keys = [key.replace("-", "_") for key in table]
    for key in (key for key in keys if keys.count(key) > 1):
        raise ConfigurationError(f"{key} is set twice, once with hyphens.")
    config = {key: value for key, value in parse_config(table, path, _KEYS).items() if key in keys}
    if "config" not in config:
        return config
    included = read_toml(included_path := path.parent / config.pop("config"))
    if "config" in included:
        raise ConfigurationError(f"{included_path} cannot name another config file.")
    return _merge_configs(_parse_table(included, included_path), config)


def _merge_configs(base: _Table, override: _Table, merged_keys: Collection[str] = _MERGED_TABLES) -> _Table:
    """Return `base | override`, except that the tables under `merged_keys` are merged recursively."""
    merged = base | override
    for key in merged_keys:
        if isinstance(base.get(key), dict) and isinstance(override.get(key), dict):
            merged[key] = _merge_configs(base[key], override[key], override[key])
    return merged


def _iter_models(config: _Table, path: Path) -> Iterator[tuple[str, _Table]]:
    """Yield the name of each of the benchmark's models, with the config of its run."""
    if (models := config.get("model")) is None:
        name = os.environ.get("GYM_HOST_MODEL") or config.get("agent") or os.environ.get("GYM_HOST_AGENT") or "default"
        yield _check_name(name), config
        return
    if models == []:
        raise ConfigurationError("model is an empty list.")
    shared = {key: value for key, value in config.items() if key != "model"}
    for entry in models if isinstance(models, list) else [models]:
        if not isinstance(entry, str | dict):
            raise ConfigurationError(f"the model {entry!r} must be a name in quotes, or a table.")
        table = dict(entry) if isinstance(entry, dict) else {"model": entry}
        name = _check_name(table.pop("name", table.get("model")), "a model")
        try:
            model_config = _merge_configs(shared, _parse_table(table, path))
        except ConfigurationError as error:
            raise ConfigurationError(f"model {name!r}: {error}") from None
        is_model_used = "url" not in model_config and model_config.get("agent") not in ("reference", "remote")
        yield name, {"model": name, **model_config} if is_model_used else model_config


def _check_name(name: object, subject: str = "it") -> str:
    if not isinstance(name, str) or not name.strip():
        raise ConfigurationError(f'{subject} needs a name that is a non-empty string, as in name = "NAME".')
    if len(encode_name(name).encode()) > _MAX_NAME_BYTES:
        raise ConfigurationError(f"a name is used as a file name, so it is limited to {_MAX_NAME_BYTES} bytes.")
    return name


def _check_distinct(path: Path, names: Iterable[object]) -> None:
    """Some file systems ignore case, so names that differ only in case would share a file."""
    seen = set()
    for name in names:
        if (key := repr(name).casefold()) in seen:
            raise ConfigurationError(f"in {path}, {name} occurs twice; give models and benchmarks distinct names.")
        seen.add(key)


def _build_run(name: RunName, config: _Table) -> SuiteRun:
    setup, (choice, options, summary_options) = build_from_config(config, _OPTION_MODELS)
    if not setup.plugins and "url" not in config:
        raise ConfigurationError('it has no plugin; add plugin = ["NAME"].')
    for source in map(str, setup.tasks.values()):
        if not Path(source).exists() and not glob.glob(source, recursive=True):  # noqa: PTH207
            raise ConfigurationError(f"there is no tasks file {source}.")
    Roles(setup.roles)
    return SuiteRun(name, replace(setup, choice=choice), options, summary_options, config.get("url"))


def _restrict_default_key(runs: list[SuiteRun]) -> list[SuiteRun]:
    """If the models are on several servers, withhold the default key from all but the default server."""
    model_runs = [run for run in runs if run.url is None and (run.setup.agent.model or run.setup.agent.model_url)]
    origins = {run.name: _get_origin(run.setup.agent.model_url) for run in model_runs}
    if len(set(origins.values())) < 2 or not os.environ.get(DEFAULT_KEY_VARIABLE):
        return runs
    restricted = {}
    for run in model_runs:
        agent = run.setup.agent
        if "model_key_variable" not in agent.model_fields_set and origins[run.name] != _get_origin(None):
            setup = replace(run.setup, agent=agent.model_copy(update={"model_key_variable": ""}))
            restricted[run.name] = replace(run, setup=setup)
    if restricted:
        log.warning(
            "The suite's models are on several servers, so %s is not sent for %s. "
            'Set model_key_variable to the name of a key\'s variable, or to "" for no key.',
            DEFAULT_KEY_VARIABLE,
            ", ".join(dict.fromkeys(repr(name.model) for name in restricted)),
        )
    return [restricted.get(run.name, run) for run in runs]


def _get_origin(url: str | None) -> tuple[str, str]:
    parts = urlsplit(url or get_default_url())
    return parts.scheme, parts.netloc.lower()


def _check_plugins(path: Path, runs: Iterable[SuiteRun]) -> None:
    """Check that each plugin exists, and accepts its run's settings and agent. No plugin is started."""
    installed = find_installed_plugins()
    managers: dict[tuple[object, ...], PluginManager | None] = {}
    for run in (run for run in runs if run.url is None):
        setup = run.setup
        with _locate_errors(path, f"benchmark {run.name.benchmark!r} for {run.name.model!r}"):
            for plugin in map(str, setup.plugins):
                if not plugin.endswith(".py"):
                    select_entry_point(plugin, installed)
                elif not Path(plugin).is_file():
                    raise ConfigurationError(f"there is no plugin file {plugin}.")
            sources = (*setup.plugins, *get_option_hooks().gym_implied_plugin(options=setup.agent))
            if sources not in managers:
                try:
                    managers[sources] = PluginManager(load_plugins(sources, defaults=True))
                except ConfigurationError:  # an error in the plugin's code, which fails only the runs that use it
                    managers[sources] = None
            if (manager := managers[sources]) and manager.environments:
                _check_settings(manager, setup)


def _check_settings(manager: PluginManager, setup: Setup) -> None:
    settings = PluginSettings(manager, setup.settings)
    for plugin, component in (*manager.environments, *manager.toolsets):
        settings.build(plugin, component)
    if normalize_name(agent := setup.agent.agent) not in (
        known := {normalize_name(cls.name) for _, cls in manager.agents}
    ):
        raise ConfigurationError(f"no enabled plugin offers the agent {agent!r}; {suggest(agent, known)}")
