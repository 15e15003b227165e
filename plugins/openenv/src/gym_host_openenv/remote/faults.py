"""Recognizes a server's outage in a step. OpenEnv sends only the message of an exception, and not its type."""

import json
import re

from gym_host_openenv.remote.client import Json

_CONNECTION_ERROR = re.compile(
    r"connection (?:refused|reset by peer|aborted|error\.)|broken pipe|all connection attempts failed"
    r"|cannot connect to (?:host|the docker daemon)|server disconnected|remote end closed connection"
    r"|server closed the connection unexpectedly|name or service not known|temporary failure in name resolution"
    r"|network is unreachable|no route to host|(?:429|50[234]) (?:(?:server|client) error|too many requests"
    r"|bad gateway|service unavailable|gateway time)|(?:error code:|http error) (?:429|50[234])\b",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r"://|\blocalhost\b|\b\d{1,3}(?:\.\d{1,3}){3}\b|[a-z]:\d{2,5}\b|[a-z\d]\.[a-z]{2,}\b", re.I)


class OutageDetector:
    """Decides whether an error message reports a connection error that the episode's actions did not cause."""

    def __init__(self) -> None:
        self._may_be_agent_error = False

    def add_action(self, action: Json) -> None:
        """The server may connect to an address that an action names, or quote an action in a later error."""
        if not self._may_be_agent_error:
            text = json.dumps(action)
            self._may_be_agent_error = bool(_ADDRESS.search(text) or _CONNECTION_ERROR.search(text))

    def is_outage(self, message: str) -> bool:
        return not self._may_be_agent_error and _CONNECTION_ERROR.search(message) is not None
