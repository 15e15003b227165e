"""The installed version of the MCP SDK.

The latest usersim, nemo-gym and openenv require version 1, so a host that is installed beside one of them gets that.
"""

import logging
from importlib.metadata import version

IS_SDK_1 = version("mcp").startswith("1.")


def limit_sdk_logging() -> None:
    """Below warnings, the SDK logs every message with its contents, and its HTTP client logs every URL."""
    for name in ("mcp", "httpx", "httpx2"):
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))
