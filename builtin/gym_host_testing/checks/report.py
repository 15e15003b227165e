"""Check results and their text format."""

from dataclasses import dataclass, field
from typing import Literal

Level = Literal["FAIL", "warn", "skip"]

_MAX_LISTED_FINDINGS = 5


@dataclass(frozen=True, slots=True)
class Finding:
    """`message` describes the problem, and `hint` what to change. Only the level `FAIL` fails a check."""

    message: str
    hint: str = ""
    level: Level = "FAIL"


@dataclass(frozen=True, slots=True)
class CheckResult:
    """One check of one environment."""

    environment: str
    title: str
    findings: list[Finding] = field(default_factory=list)

    @property
    def status(self) -> str:
        levels = {finding.level for finding in self.findings}
        return next((level for level in ("FAIL", "warn", "skip") if level in levels), "ok")

    def format_lines(self) -> list[str]:
        """Return the report lines. Findings are grouped by `hint`, which is printed once per group."""
        lines = [f"{self.status:4}  {self.environment}: {self.title}"]
        messages_by_hint: dict[str, list[str]] = {}
        for finding in dict.fromkeys(self.findings):
            messages_by_hint.setdefault(finding.hint, []).append(finding.message)
        for hint, messages in messages_by_hint.items():
            overflow = (
                [f"and {len(messages) - _MAX_LISTED_FINDINGS} more like these"]
                if len(messages) > _MAX_LISTED_FINDINGS
                else []
            )
            lines += [f"      - {message}" for message in [*messages[:_MAX_LISTED_FINDINGS], *overflow]]
            lines += [f"        {hint}"] if hint else []
        return lines
