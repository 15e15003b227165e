"""Serves static web pages and their common scripts and styles, which are in `shared`.

Each page's path has one segment and its links are relative, so it works behind a proxy's path prefix.
"""

from pathlib import Path

from fastapi import FastAPI, Response

from gym_host.errors import HostError

_SHARED_DIRECTORY = Path(__file__).with_name("shared")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CSP_DIRECTIVES = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # Trusted Types: the browser rejects strings in HTML sinks such as innerHTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CSP_DIRECTIVES),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def add_pages(app: FastAPI, pages: dict[str, Path]) -> None:
    """Serve each directory's `index.html` at its path in `pages`, and its files at `/ui/<directory>/<name>`."""
    files = (
        path
        for directory in (_SHARED_DIRECTORY, *pages.values())
        for path in directory.iterdir()
        if path.suffix in _MEDIA_TYPES
    )
    paths_by_name = {(path.parent.name, path.name): path for path in files}

    def add_page(path: str, directory: Path) -> None:
        @app.get(path, include_in_schema=False)
        async def get_page() -> Response:
            return await get_file(directory.name, "index.html")

    @app.get("/ui/{directory}/{name}", include_in_schema=False)
    async def get_file(directory: str, name: str) -> Response:
        if (path := paths_by_name.get((directory, name))) is None:
            raise HostError(404, "The web page has no such file.")
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    for path, directory in pages.items():
        add_page(path, directory)
