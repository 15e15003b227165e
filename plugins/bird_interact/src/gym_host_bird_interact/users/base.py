"""The simulated user interface."""

from dataclasses import dataclass
from typing import Protocol

from gym_host_bird_interact.data.database_docs import DatabaseDocs
from gym_host_bird_interact.data.records import Ambiguity
from gym_host_bird_interact.sql.tokens import Dialect

REFUSAL = "Sorry, I can't answer that. Ask me what I meant by something in my request."


@dataclass(frozen=True)
class Intent:
    """The user's full knowledge of the current phase."""

    request: str
    """The request as shown to the agent."""
    clear_request: str
    gold: tuple[str, ...]
    annotations: tuple[Ambiguity, ...]
    database_docs: DatabaseDocs
    dialect: Dialect


class User(Protocol):
    """Answers each question independently of the earlier ones."""

    label: str
    """The value of `user` in results."""

    async def answer_question(self, question: str, intent: Intent) -> str: ...
