"""Parses a Dockerfile into a `SandboxSpec` for an existing root filesystem, without an image builder."""

import json
import posixpath
import re
import shlex
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from gym_host_harbor.errors import TaskRefusedError
from gym_host_harbor.requirements import check_user
from gym_host_harbor.sandbox_spec import CopyAction, RunAction, SandboxSpec

_DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
_IGNORED_INSTRUCTIONS = (
    "CMD",
    "EXPOSE",
    "HEALTHCHECK",
    "LABEL",
    "MAINTAINER",
    "ONBUILD",
    "STOPSIGNAL",
    "VOLUME",
)
_LINE_CONTINUATION = re.compile(r"\\[ \t]*$")
_HEREDOC = re.compile(r"(?<![<\w])<<-?([\"']?)([A-Za-z_]\w*)\1")
_QUOTED = r"\\.|'[^']*'|\"(?:\\.|[^\"\\])*\""
_VARIABLE = r"\$(\w+)|\$\{(\w+)(?::?([-+])([^}]*))?\}"
_SHELL_SHEBANG = re.compile(r"#! *\S*/(?:env +)?(?:ba)?sh(?: +(-[a-z]+))? *(?:\n|\Z)")
_FLAGS = re.compile(r"(?:--[\w-]+(?:=\S+)?\s+)*")


def parse_dockerfile(text: str, context: Path, *, with_actions: bool) -> SandboxSpec:
    """With `with_actions=False`, skip COPY, ADD and RUN, for a root that already contains their results."""
    spec, workdir, user, stage_count = SandboxSpec(), "/", "", 0
    build_args: dict[str, str] = {}
    shell: list[str] = []
    for instruction, operands in _iter_instructions(text):
        variables = _DEFAULT_ENV | build_args | spec.env
        match instruction:
            case "FROM":
                spec, workdir, user, stage_count = SandboxSpec(), "/", "", stage_count + 1
                if stage_count > 1 and with_actions:
                    raise _make_build_required_error("several stages")
            case "ARG":
                pairs = (word.partition("=") for word in _split_words(operands, variables))
                build_args |= {name: value for name, has_value, value in pairs if has_value}
            case "ENV":
                spec.env |= _parse_env(operands, variables)
            case "WORKDIR":
                workdir = posixpath.normpath(posixpath.join(workdir, _expand_variables(operands, variables)))
                spec.actions += [RunAction("true", workdir, {})] if with_actions else []  # creates it
            case "USER":
                user = _expand_variables(operands, variables)
            case "ENTRYPOINT":
                spec.has_entrypoint = True
            case "SHELL":
                shell = _parse_json_form(operands) or []
            case "RUN":
                spec.actions += [_parse_run(operands, shell, workdir, variables)] if with_actions else []
            case "COPY" | "ADD":
                spec.actions += _parse_copy(instruction, operands, context, workdir, variables) if with_actions else []
            case _ if instruction not in _IGNORED_INSTRUCTIONS:
                raise TaskRefusedError(f"its Dockerfile has the unknown instruction {instruction[:40]!r}")
    check_user(user)
    spec.workdir = workdir
    return spec


def _make_build_required_error(feature: str) -> TaskRefusedError:
    return TaskRefusedError(f"its Dockerfile has {feature}, which requires an image build; omit --set root=")


def _iter_instructions(text: str) -> Iterator[tuple[str, str]]:
    lines = iter(text.split("\n"))
    code_lines = (line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    for line in code_lines:
        while _LINE_CONTINUATION.search(line):
            line = _LINE_CONTINUATION.sub("", line) + next(code_lines, "")
        instruction, operands = [*line.split(None, 1), "", ""][:2]
        instruction, operands = instruction.upper(), operands.strip()
        quoted = [match.span() for match in re.finditer(_QUOTED, operands)]
        for heredoc in _HEREDOC.finditer(operands) if instruction in ("RUN", "COPY", "ADD") else ():
            if not any(start < heredoc.start() < end for start, end in quoted):
                for body in lines:
                    operands += f"\n{body}"
                    if body.lstrip("\t") == heredoc[2]:
                        break
        yield instruction, operands


def _expand_variables(word: str, variables: Mapping[str, str], pattern: str = f"{_VARIABLE}|{_QUOTED}") -> str:
    def replace(match: re.Match[str]) -> str:
        if (text := match[0])[0] == '"':
            return _expand_variables(text[1:-1], variables, rf'{_VARIABLE}|\\["$\\]')
        if text[0] != "$":
            return text[1:] if text[0] == "\\" else text[1:-1]
        value = variables.get(match[1] or match[2], "")
        return _expand_variables(match[4], variables) if match[3] == ("+" if value else "-") else value

    return re.sub(pattern, replace, word)


def _split_words(text: str, variables: Mapping[str, str]) -> list[str]:
    return [_expand_variables(word, variables) for word in re.findall(rf"(?:{_QUOTED}|\S)+", text)]


def _parse_env(operands: str, variables: Mapping[str, str]) -> dict[str, str]:
    first, value = [*operands.split(None, 1), "", ""][:2]
    if "=" not in first:
        return {first: _expand_variables(value, variables)}
    return {name: value for name, _, value in (word.partition("=") for word in _split_words(operands, variables))}


def _split_flags(operands: str) -> tuple[dict[str, str], str]:
    flags = next(_FLAGS.finditer(operands))[0]
    return {name: value for name, _, value in (flag.partition("=") for flag in flags.split())}, operands[len(flags) :]


def _parse_json_form(operands: str) -> list[str] | None:
    try:
        words = json.loads(operands)
    except ValueError:
        return None
    return list(map(str, words)) if isinstance(words, list) else None


def _parse_run(operands: str, shell: list[str], workdir: str, variables: dict[str, str]) -> RunAction:
    """Shell commands go to the sandbox's own bash, where the installers are no-ops."""
    _, command = _split_flags(operands)
    if (words := _parse_json_form(command)) is not None:
        return RunAction(shlex.join(words), workdir, variables)
    first, *lines = command.split("\n")
    if _HEREDOC.fullmatch(first):
        command = "\n".join(line.lstrip("\t") if first.startswith("<<-") else line for line in lines[:-1])
        if shebang := _SHELL_SHEBANG.match(command):
            return RunAction(f"set {shebang[1]}; {command}" if shebang[1] else command, workdir, variables)
        if command.startswith("#!"):
            return RunAction(f"{command}\n", workdir, variables, is_script=True)
    if shell and posixpath.basename(shell[0]) not in ("sh", "bash"):
        command = shlex.join([*shell, command])
    return RunAction(command, workdir, variables)


def _parse_copy(
    instruction: str, operands: str, context: Path, workdir: str, variables: Mapping[str, str]
) -> Iterator[CopyAction]:
    flags, operands = _split_flags(operands)
    if unsupported_flags := flags.keys() - {"--chmod", "--chown", "--link"}:
        raise _make_build_required_error(f"{instruction} {min(unsupported_flags)}")
    if "\n" in operands:
        raise _make_build_required_error(f"{instruction} from a here-document")
    json_words = _parse_json_form(operands)
    words = (
        _split_words(operands, variables)
        if json_words is None
        else [_expand_variables(word, variables, _VARIABLE) for word in json_words]
    )
    if len(words) < 2:
        raise TaskRefusedError(f"its Dockerfile has a {instruction} without a source and a target")
    target = posixpath.join(workdir, words[-1])
    for pattern in words[:-1]:
        if "://" in pattern:
            raise _make_build_required_error(f"{instruction} from a URL")
        relative_pattern = re.sub(r"\*+", "*", posixpath.normpath(f"/{pattern}").lstrip("/"))
        sources = sorted(context.glob(relative_pattern)) if relative_pattern else [context]
        if not sources or not all(
            source.exists() and source.resolve().is_relative_to(context.resolve()) for source in sources
        ):
            raise TaskRefusedError(f"its Dockerfile copies {pattern!r}, which is not in its environment directory")
        for source in sources:
            if instruction == "ADD" and source.is_file() and tarfile.is_tarfile(source):
                raise _make_build_required_error("ADD of an archive")
            if (source.is_dir() or "*" in relative_pattern) and (context / ".dockerignore").exists():
                raise _make_build_required_error("a .dockerignore beside it")
            yield CopyAction(source, target, flags.get("--chmod"))
