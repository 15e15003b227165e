"""The environment's settings."""

from typing import Any, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from gym_host_textarena.catalog import ALL_GAME_IDS, DEFAULT_GAME_IDS, LONG_GAME_IDS, resolve_game_id


class TextArenaSettings(BaseModel):
    # The first three only select tasks, and an id always means the same task, so a resumed run may change them.
    games: list[str] = Field(
        default=list(DEFAULT_GAME_IDS),
        min_length=1,
        exclude=True,
        description="Names or ids, as a list or with commas between them. 'all' is every variant of every game.",
    )
    size: int = Field(default=10, ge=1, exclude=True, description="The number of tasks of each game.")
    seed: int = Field(
        default=0, ge=0, exclude=True, description="The seed of each game's first task. The rest count up."
    )
    fixes: bool = Field(
        default=True, description="Correct the rewards that go against their game's rules, and omit unwinnable tasks."
    )

    @field_validator("games", mode="before")
    @classmethod
    def _split_names(cls, games: Any) -> Any:
        names = games if isinstance(games, list | tuple) else str(games).split(",")
        return [name for item in names if (name := str(item).strip())]

    @field_validator("games")
    @classmethod
    def _resolve_names(cls, names: list[str]) -> list[str]:
        ids = (item for name in names for item in (ALL_GAME_IDS if name.lower() == "all" else [resolve_game_id(name)]))
        return list(dict.fromkeys(ids))

    @model_validator(mode="after")
    def _omit_long_default_games(self) -> Self:
        if self.fixes and "games" not in self.model_fields_set:
            self.games = [game for game in self.games if game not in LONG_GAME_IDS]
        return self
