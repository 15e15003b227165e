"""Tests that every sandbox back end must pass. They need pytest and pytest-asyncio, and reach no network."""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("commands", "limits", "state", "verification")))

from gym_host_sandbox.conformance.commands import CommandTests  # noqa: E402
from gym_host_sandbox.conformance.limits import LimitTests  # noqa: E402
from gym_host_sandbox.conformance.state import StateTests  # noqa: E402
from gym_host_sandbox.conformance.verification import VerificationTests  # noqa: E402

__all__ = ["BackendConformance"]


class BackendConformance(CommandTests, VerificationTests, StateTests, LimitTests):
    """Subclass it as `TestNAME`, with a fixture `backend_options` that returns keywords for `open_sandbox()`.

    The image needs bash, coreutils, grep, setsid, tar and python3, and must run as root.
    """
