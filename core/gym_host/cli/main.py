"""The entry point of `gym-host`. It imports nothing slow until Ctrl-C is handled."""

import os
import sys

_INTERRUPTED_STATUS = 130


def main() -> None:
    previous_hook = sys.unraisablehook

    def exit_if_interrupted(unraisable: sys.UnraisableHookArgs) -> None:
        """Python prints and discards an exception in a finalizer, such as that of an import's lock."""
        error = unraisable.exc_value
        if isinstance(error, KeyboardInterrupt) or getattr(error, "is_interrupt", False):
            os._exit(_INTERRUPTED_STATUS)
        previous_hook(unraisable)

    try:
        sys.unraisablehook = exit_if_interrupted
        _run_command()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_STATUS)
    finally:
        sys.unraisablehook = previous_hook


def _run_command() -> None:
    import signal

    # Nothing needs cleanup yet, and an extension module may turn a KeyboardInterrupt into an ImportError.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED_STATUS))
    try:
        from gym_host.cli.app import load_command

        command = load_command()
    finally:
        if handler is signal.default_int_handler:
            signal.signal(signal.SIGINT, handler)
    command()
