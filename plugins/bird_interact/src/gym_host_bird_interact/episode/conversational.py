"""c-interact mode: a conversation in which each phase allows one submission and one retry."""

from gym_host import Agent, ToolResult, Turn, converse, episode_tool
from gym_host_bird_interact.data.database_docs import dump_json
from gym_host_bird_interact.episode.arguments import Question, Sql
from gym_host_bird_interact.episode.progress import TaskProgress, format_verdict

FOLLOW_UP = "Thank you. I have a follow-up: "

# Stored rollouts contain this text, and replay compares it.
_RETRY = "That is not what I need. You have one more try: mend the SQL and submit it again."
_REWARDS = ((0.7, 0.5), (0.3, 0.2))
"""Indexed by phase, then by attempt."""
_MAX_TURNS = 4

_INSTRUCTIONS = """\
You turn a user's request into {dialect} SQL. The request may be unclear, and may rely on terms that only the \
knowledge base or the user can explain.

Put questions to the user with ask_user, at most {questions} in the whole conversation. Send your SQL with \
submit_sql, and wait for the user. A wrong submission may be retried once, for a smaller reward. After a right one \
the user may have a follow-up. A message without a tool call ends the conversation.

Schema of the database {database}:
{schema}

Knowledge base:
{knowledge}"""


class ConversationalMode:
    """The two tools, and the user's side of the conversation."""

    def __init__(self, progress: TaskProgress, patience: int) -> None:
        self._progress = progress
        self._max_questions = progress.record.ambiguity_count + patience
        self._attempt_count = 0
        self._next_message: str | None = None

    async def run_agent(self, agent: Agent) -> None:
        progress = self._progress
        instructions = _INSTRUCTIONS.format(
            dialect=progress.dialect,
            questions=self._max_questions,
            database=progress.record.selected_database,
            schema=progress.database_docs.schema,
            knowledge=dump_json(list(progress.get_knowledge().values())),
        )
        opening = [
            {"role": "system", "content": instructions},
            {"role": "user", "content": progress.record.amb_user_query},
        ]
        await converse(agent, self, max_turns=_MAX_TURNS, opening=opening)

    async def reply(self, turn: Turn) -> str | None:
        """Return the user's reply to the turn's submission, or None to end the conversation."""
        message, self._next_message = self._next_message, None
        return message

    @episode_tool
    async def ask_user(self, arguments: Question) -> ToolResult:
        """Ask the user about one unclear point of the request."""
        if self._progress.question_count >= self._max_questions:
            return ToolResult("The user will answer no more questions. Call submit_sql.", is_error=True)
        answer = await self._progress.ask_user(arguments.question)
        return ToolResult(f"{answer}\n\nQuestions left: {self._max_questions - self._progress.question_count}")

    @episode_tool
    async def submit_sql(self, arguments: Sql) -> ToolResult:
        """Submit your SQL for the current request, to be run and graded. This ends your turn."""
        progress = self._progress
        rewards = _REWARDS[len(progress.rewards)]
        if self._attempt_count == len(rewards):  # the retry was cancelled by the tool timeout
            return ToolResult("No attempt is left.", is_error=True, ends="episode")
        reward = rewards[self._attempt_count]
        self._attempt_count += 1
        verdict = await progress.submit(arguments.sql, reward)
        if verdict.passed and not progress.is_solved:
            self._attempt_count, self._next_message = 0, FOLLOW_UP + progress.phase.query
        elif not verdict.passed and self._attempt_count < len(rewards):
            self._next_message = _RETRY
        return ToolResult(
            format_verdict(verdict, reward), not verdict.passed, "turn" if self._next_message else "episode"
        )
