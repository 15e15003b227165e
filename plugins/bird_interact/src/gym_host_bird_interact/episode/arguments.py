"""The tools' arguments."""

from pydantic import BaseModel, Field


class Sql(BaseModel):
    sql: str = Field(max_length=100_000)


class Question(BaseModel):
    question: str = Field(max_length=10_000)


class Column(BaseModel):
    table_name: str
    column_name: str


class KnowledgeName(BaseModel):
    knowledge_name: str
