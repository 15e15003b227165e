"""The back end `docker`, for Docker and Podman. Importing this package does not import the engine's client."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gym_host_sandbox.docker.images import Image


async def prepare_image(*, image: str | None = None, build: str | os.PathLike[str] | None = None) -> Image:
    """Pull `image`, or build the directory `build`, unless the engine has the result. Return the image's settings."""
    from gym_host_sandbox.docker.engine import Engine
    from gym_host_sandbox.docker.images import load_image

    if (image is None) == (build is None):
        raise TypeError("prepare_image() needs either image= or build=")
    async with Engine() as engine:
        return await load_image(engine, image, None if build is None else Path(build))
