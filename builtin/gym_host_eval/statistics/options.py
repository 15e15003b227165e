"""The options of a summary, which `eval` and `summary` share."""

from pydantic import Field

from gym_host.limits import Options, metavar


class SummaryOptions(Options):
    """Summary"""

    group_by: str | None = Field(
        None, min_length=1, description="Also give the figures for each value of this field of the tasks or grades."
    )
    pass_threshold: float = Field(1, description="The lowest reward that counts as a pass, in pass@k and pass^k.")
    pass_field: str | None = Field(
        None,
        min_length=1,
        description="The score or grade field that decides a pass, in place of the reward.",
        json_schema_extra=metavar("NAME"),
    )
