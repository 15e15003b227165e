"""A shell that keeps its state from one command to the next.

Each command runs in a new bash, which restores the state that the previous one saved. So no `exit`, `exec`, infinite
loop or unclosed quote can leave the next command without a shell.
"""

import shlex
import string
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from gym_host_sandbox.execution import ProcessResult, Request
from gym_host_sandbox.options import MIB, format_exports

_MAX_STATE_BYTES = MIB
_SAVED_MARKER = b"# saved\n"
_STATE_TOO_LARGE_NOTICE = (
    b"\n[The shell is as it was before this command, since its variables would be over 1 MiB. Use files.]\n"
)
_ALL_VARIABLE_NAMES = " ".join(f'"${{!{letter}@}}"' for letter in string.ascii_letters + "_")
_SET_BY_BASH = (
    "BASH*|_|__gym_*|COMP_WORDBREAKS|DIRSTACK|EPOCH*|EUID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|PWD|RANDOM|"
    "SECONDS|SHELLOPTS|SHLVL|SRANDOM|UID"
)

# The state is written to the original stderr, and the command's stderr is merged into stdout. Saving starts no process,
# so it also works at the process limit. `set -e` and `set -x` last for one command. `builtin` is needed because the
# agent's functions may shadow builtins.
_SAVE_STATE_SCRIPT = (
    "exec {__gym_state}>&2 2>&1; "
    "__gym_save() { builtin set +aeuvx; builtin trap - DEBUG ERR; "
    '[[ $BASHPID != "$$" ]] && builtin return; __gym_saved=1; '
    'builtin printf \'builtin cd %q || builtin cd "$__gym_home"\\n\' "$PWD"; '
    "for ((__gym_n = ${#DIRSTACK[@]} - 1; __gym_n > 0; __gym_n--)); do "
    "builtin printf 'builtin pushd -n -- %q >/dev/null\\n' \"${DIRSTACK[__gym_n]}\"; done; "
    f"for __gym_name in {_ALL_VARIABLE_NAMES}; do "
    f"case $__gym_name in {_SET_BY_BASH}) ;; *) "
    '[[ ${__gym_env[$__gym_name]+x} && ${__gym_env[$__gym_name]} == "${!__gym_name}" ]] || '
    'builtin declare -p "$__gym_name";; esac; done; '
    'builtin mapfile -td "" __gym_names </proc/$$/environ; '
    'for __gym_name in "${__gym_names[@]%%=*}" "${!__gym_env[@]}"; do '
    '[[ -v $__gym_name ]] || builtin printf "unset %q\\n" "$__gym_name"; done; '
    'builtin echo "shopt -s ${BASHOPTS//:/ }"; builtin umask -p; builtin shopt -po pipefail; '
    "builtin unset -f __gym_save; builtin declare -f; builtin alias -p; "
    f"builtin echo '{_SAVED_MARKER.decode().strip()}'; }} >&$__gym_state 2>/dev/null; "
)
_RUN_COMMAND_SCRIPT = (
    "builtin trap '{ [[ ${__gym_saved-} ]] || __gym_save; } 2>/dev/null' EXIT; builtin eval \"$__gym_command\"; "
    '{ __gym_status=$?; __gym_save; builtin exit "$__gym_status"; } 2>/dev/null'
)


class Shell:
    def __init__(
        self, execute: Callable[[Request], Awaitable[ProcessResult]], state: bytes, workdir: str, env: Mapping[str, str]
    ) -> None:
        self.state = state
        """The script that restores the directory, variables, functions and aliases. It omits unchanged `env` values,
        which may be credentials that a snapshot must not contain."""
        self._execute = execute
        initial_values = " ".join(f'[{name}]="${name}"' for name in env)
        self._script_prefix = (
            f"{format_exports(env)}declare -A __gym_env=({initial_values}); __gym_home={shlex.quote(workdir)}; "
        )

    async def run(self, command: str, timeout: float, output_limit: int) -> ProcessResult:
        """Run `command`, with both its streams in the result's `stdout`. A timeout leaves the state unchanged."""
        # The command and the state are passed on stdin, since the state may not be valid UTF-8.
        restore = 'IFS= read -rd "" __gym_command; IFS= read -rd "" __gym_text; exec </dev/null; '
        script = (
            f'{self._script_prefix}{_SAVE_STATE_SCRIPT}{restore}eval "$__gym_text" 2>/dev/null; {_RUN_COMMAND_SCRIPT}'
        )
        stdin = command.encode(errors="replace") + b"\0" + self.state
        result = await self._execute(
            Request(script.encode(errors="replace"), stdin, timeout, output_limit, _MAX_STATE_BYTES)
        )
        if result.stderr.endswith(_SAVED_MARKER) and result.is_stderr_complete:
            self.state = result.stderr
        elif not result.is_stderr_complete:
            return replace(result, stdout=result.stdout + _STATE_TOO_LARGE_NOTICE)
        elif result.exit_code == 127 and not result.stdout:  # the shell itself did not start
            return ProcessResult(127, result.stderr[:output_limit])
        return result
