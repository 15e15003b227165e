"""Chooses the sandbox back end."""

import logging
import os

from gym_host import ConfigurationError, EpisodeError
from gym_host_harbor.sandbox_spec import BUBBLEWRAP, DOCKER
from gym_host_harbor.settings import HarborSettings
from gym_host_sandbox import check_backend, get_default_backend

log = logging.getLogger(__name__)


async def resolve_backend(settings: HarborSettings, *, has_images: bool) -> HarborSettings:
    """Return `settings` with `backend` set, so that a rollout records it and a resume cannot mix two back ends."""
    has_bubblewrap_settings = bool(settings.root or settings.builder)
    if has_bubblewrap_settings and settings.backend not in (None, BUBBLEWRAP):
        raise ConfigurationError(f"root and builder are settings of bubblewrap; omit them with {settings.backend}.")
    backend = settings.backend or (BUBBLEWRAP if has_bubblewrap_settings else await _detect_backend(has_images))
    if backend == BUBBLEWRAP and settings.runtime:
        raise ConfigurationError("runtime needs tasks with an image and a container engine, at DOCKER_HOST.")
    network = bool(settings.network) if backend == BUBBLEWRAP else settings.network
    return settings.model_copy(update={"backend": backend, "network": network})


async def _detect_backend(has_images: bool) -> str:
    if os.environ.get("GYM_HOST_SANDBOX_BACKEND"):
        return get_default_backend()
    if not has_images:
        return BUBBLEWRAP
    try:
        await check_backend(DOCKER)
    except (ConfigurationError, EpisodeError) as error:
        log.warning("The tasks run on bubblewrap, since no container engine answers: %s", error)
        return BUBBLEWRAP
    return DOCKER
