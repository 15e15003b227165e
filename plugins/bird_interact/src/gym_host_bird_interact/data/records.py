"""Task records as stored in the benchmark's files, including ground truth, which is never copied to a `Task`."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, field_validator, model_validator

Scripts = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    AfterValidator(lambda scripts: tuple(script for script in scripts if script.strip())),
]


class Row(BaseModel, frozen=True):
    """A model that treats a null field as missing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, row: Any) -> Any:
        return {key: value for key, value in row.items() if value is not None} if isinstance(row, dict) else row


class Conditions(Row, frozen=True):
    order: bool = False
    decimal: tuple[Annotated[int, Field(le=100)], ...] = ()
    """The decimal places that the question requests, if any. Some files list one number per rounded column."""

    @field_validator("decimal", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    @field_validator("decimal")
    @classmethod
    def _drop_negative_values(cls, value: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(decimals for decimals in value if decimals >= 0)


class Ambiguity(Row, frozen=True):
    term: str
    sql_snippet: str = ""
    type: str = ""
    deleted_knowledge: int = -1


class QueryAmbiguities(Row, frozen=True):
    critical_ambiguity: tuple[Ambiguity, ...] = ()
    non_critical_ambiguity: tuple[Ambiguity, ...] = ()


class PhaseGroundTruth(Row, frozen=True):
    """The ground truth of one phase."""

    sol_sql: Scripts = ()
    test_cases: Scripts = ()


class GroundTruth(PhaseGroundTruth, frozen=True):
    instance_id: str
    follow_up: PhaseGroundTruth | None = None


class Phase(PhaseGroundTruth, frozen=True):
    query: str = ""
    """The unambiguous version of the request."""
    category: str = "Query"
    conditions: Conditions = Conditions()

    @property
    def is_query(self) -> bool:
        return self.category == "Query"

    @property
    def has_tests(self) -> bool:
        """Whether test cases grade this phase. Those of a query phase are never run."""
        return not self.is_query and bool(self.test_cases)

    @property
    def gold_submission(self) -> str:
        """The gold SQL as one script. Each semicolon is on its own line, in case a line comment precedes it."""
        return "\n;\n".join(self.sol_sql)


class Record(Phase, frozen=True):
    """One task, which is also its own first phase."""

    instance_id: str = Field(min_length=1)
    selected_database: str = Field(pattern=r"^\w[\w .-]*$")
    amb_user_query: str
    db_file_path: str | None = None
    preprocess_sql: Scripts = ()
    clean_up_sqls: Scripts = ()
    user_query_ambiguity: QueryAmbiguities = QueryAmbiguities()
    knowledge_ambiguity: tuple[Ambiguity, ...] = ()
    follow_up: Phase = Phase()

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (self, self.follow_up) if self.follow_up.sol_sql else (self,)

    @property
    def ambiguity_count(self) -> int:
        """The number of ambiguities that count toward the budget."""
        return len(self.user_query_ambiguity.critical_ambiguity) + len(self.knowledge_ambiguity)

    @property
    def annotations(self) -> tuple[Ambiguity, ...]:
        query = self.user_query_ambiguity
        return (*query.critical_ambiguity, *self.knowledge_ambiguity, *query.non_critical_ambiguity)

    @property
    def masked_knowledge(self) -> frozenset[int]:
        return frozenset(ambiguity.deleted_knowledge for ambiguity in self.knowledge_ambiguity)

    def merge_ground_truth(self, truth: GroundTruth) -> Record:
        follow_up = self.follow_up
        if truth.follow_up is not None:
            follow_up = follow_up.model_copy(update=dict(truth.follow_up))
        return self.model_copy(
            update={"sol_sql": truth.sol_sql, "test_cases": truth.test_cases, "follow_up": follow_up}
        )
