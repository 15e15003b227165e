"""Replaces Ray and TransferQueue, which runs on Ray, with stub modules. No Ray process is ever started."""

import os
import sys
from unittest.mock import MagicMock

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

RAY_MODULES = (
    "ray ray.actor ray.exceptions ray.experimental ray.experimental.state ray.experimental.state.api ray.util "
    "ray.util.placement_group ray.util.scheduling_strategies ray.util.collective"
)


def apply_remote(*targets, **options):
    """`ray.remote`, with or without options. The class stays local."""
    return targets[0] if targets else apply_remote


for name in [*RAY_MODULES.split(), "transfer_queue"]:
    sys.modules[name] = MagicMock(__spec__=MagicMock(), __path__=[], __version__="2.99.0", remote=apply_remote)
