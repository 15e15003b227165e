"""a-interact mode: the agent explores, asks and submits in any order, and each call is charged to one budget."""

from typing import Any

from gym_host import Agent, ToolArgumentsError, ToolResult, TypedToolset, episode_tool
from gym_host_bird_interact.data.database_docs import dump_json
from gym_host_bird_interact.databases.base import SqlError
from gym_host_bird_interact.episode.arguments import Column, KnowledgeName, Question, Sql
from gym_host_bird_interact.episode.progress import TaskProgress, format_verdict
from gym_host_bird_interact.episode.tables import MAX_DISPLAYED_ROWS, format_table

COSTS = {
    "execute_sql": 1,
    "get_schema": 1,
    "get_all_column_meanings": 1,
    "get_column_meaning": 0.5,
    "get_all_external_knowledge_names": 0.5,
    "get_knowledge_definition": 0.5,
    "get_all_knowledge_definitions": 1,
    "ask_user": 2,
    "submit_sql": 3,
}
_REWARDS = (0.7, 0.3)
_MINI_REWARD = 1.0

_INSTRUCTIONS = """\
You turn a user's request into {dialect} SQL. The request may be unclear, and may rely on terms that only the \
knowledge base or the user can explain.

Every tool call is paid for from one budget, even if it fails; each tool's description gives its cost. A call that \
you cannot afford is refused, except submit_sql. A submission made with 3 or less left is your last.

Only SQL sent with submit_sql counts. If it is right, the user may have a follow-up, which you solve from the same \
budget. A message without a tool call ends your work."""

_OPENING = "Database: {database}\nTask: {task}\nBudget: {budget:g}\n\n{request}"


class AgenticMode(TypedToolset):
    """Charges each tool call to the budget, and appends the remaining budget to its output."""

    def __init__(self, progress: TaskProgress, patience: int, *, flatten_long_tables: bool = False) -> None:
        super().__init__(_Tools(progress, flatten_long_tables))
        self._progress = progress
        self.budget: float = 6 + 2 * progress.record.ambiguity_count + 2 * patience
        self._last_submission_made = False

    async def run_agent(self, agent: Agent) -> None:
        record = self._progress.record
        opening = _OPENING.format(
            database=record.selected_database,
            task=record.instance_id,
            budget=self.budget,
            request=record.amb_user_query,
        )
        instructions = _INSTRUCTIONS.format(dialect=self._progress.dialect)
        await agent.respond([{"role": "system", "content": instructions}, {"role": "user", "content": opening}])

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        cost, previous_budget = COSTS[name], self.budget
        if self._last_submission_made:  # and was cancelled by the tool timeout
            return ToolResult("The budget is spent.", is_error=True, ends="episode")
        if name != "submit_sql" and cost > previous_budget:
            refusal = f"{name} costs {cost:g}, so it was not run. You can still call submit_sql."
            return self._append_budget(ToolResult(refusal, is_error=True))
        self.budget = max(0, previous_budget - cost)
        self._last_submission_made = name == "submit_sql" and previous_budget <= cost
        try:
            result = await super().call(name, arguments)
        except ToolArgumentsError:
            self.budget, self._last_submission_made = previous_budget, False
            raise
        if name == "submit_sql":
            self._append_next_step(result)
        return self._append_budget(result)

    def _append_next_step(self, result: ToolResult) -> None:
        if self._progress.is_solved:
            result.output, result.ends = f"{result.output} The task is complete.", "episode"
        elif self._last_submission_made:
            result.output, result.ends = f"{result.output}\nThe budget is spent, so the task ends here.", "episode"
        elif not result.is_error:
            result.output += f"\n\nThe user has a follow-up: {self._progress.phase.query}"

    def _append_budget(self, result: ToolResult) -> ToolResult:
        result.output = f"{result.output}\n\nBudget left: {self.budget:g}"
        return result


class _Tools:
    def __init__(self, progress: TaskProgress, flatten_long_tables: bool) -> None:
        self._progress = progress
        self._flatten = flatten_long_tables

    @episode_tool
    async def execute_sql(self, arguments: Sql) -> ToolResult:
        """Run one read-only statement (SELECT, WITH or EXPLAIN) and see up to 100 rows. Costs 1."""
        try:
            return ToolResult(
                format_table(
                    await self._progress.run_read_only(arguments.sql, MAX_DISPLAYED_ROWS), flatten=self._flatten
                )
            )
        except SqlError as error:
            return ToolResult(f"SQL error: {error}", is_error=True)

    @episode_tool
    async def get_schema(self) -> str:
        """Get every table's definition, with a few sample rows. Costs 1."""
        return self._progress.database_docs.schema

    @episode_tool
    async def get_all_column_meanings(self) -> str:
        """Get the meaning of every column. Costs 1."""
        return self._progress.database_docs.all_meanings

    @episode_tool
    async def get_column_meaning(self, arguments: Column) -> ToolResult:
        """Get the meaning of one column. Costs 0.5."""
        meaning = self._progress.database_docs.get_column_meaning(arguments.table_name, arguments.column_name)
        return ToolResult("No meaning was found for that column.", True) if meaning is None else ToolResult(meaning)

    @episode_tool
    async def get_all_external_knowledge_names(self) -> str:
        """List the names of the knowledge base's entries. Costs 0.5."""
        return dump_json(list(self._progress.get_knowledge()))

    @episode_tool
    async def get_knowledge_definition(self, arguments: KnowledgeName) -> ToolResult:
        """Get one entry of the knowledge base by its exact name. Costs 0.5."""
        if not arguments.knowledge_name:  # as in the official service
            return ToolResult(await self.get_all_knowledge_definitions())
        entry = self._progress.get_knowledge().get(arguments.knowledge_name)
        return ToolResult("No entry of that name was found.", True) if entry is None else ToolResult(dump_json(entry))

    @episode_tool
    async def get_all_knowledge_definitions(self) -> str:
        """Get every entry of the knowledge base. Costs 1."""
        return dump_json(list(self._progress.get_knowledge().values()))

    @episode_tool
    async def ask_user(self, arguments: Question) -> str:
        """Ask the user about one unclear point of the request. Costs 2."""
        return await self._progress.ask_user(arguments.question)

    @episode_tool
    async def submit_sql(self, arguments: Sql) -> ToolResult:
        """Submit your SQL for the current request, to be run and graded. Costs 3."""
        reward = _MINI_REWARD if self._progress.is_mini else _REWARDS[len(self._progress.rewards)]
        verdict = await self._progress.submit(arguments.sql, reward)
        return ToolResult(format_verdict(verdict, reward), is_error=not verdict.passed)
