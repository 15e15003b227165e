"""Routes for `/ui` and `/docs`. The pages are static, so they need no API key."""

from pathlib import Path

from fastapi import Response
from fastapi.responses import PlainTextResponse, RedirectResponse

from gym_host.server.app import Routes
from gym_host_web.pages import add_pages


def add_routes(routes: Routes) -> None:
    directory = Path(__file__).parent
    add_pages(routes.app, {"/ui": directory / "playground", "/docs": directory / "reference"})

    @routes.app.get("/ui/codex.toml", include_in_schema=False)
    async def get_codex_settings() -> Response:
        return PlainTextResponse((directory / "codex.toml").read_bytes())

    def add_redirect(path: str, location: str) -> None:
        @routes.app.get(path, include_in_schema=False)
        async def redirect() -> Response:
            return RedirectResponse(location)

    for path, location in {"/": "ui", "/ui/": "../ui", "/docs/": "../docs"}.items():
        add_redirect(path, location)  # relative, so that a proxy's path prefix is kept
