"""The files of a new plugin's package, filled in from the templates beside this module."""

from importlib.resources import files
from string import Template


def render_package_files(name: str, kind: str, host_source: str) -> dict[str, str]:
    """Return each file's text by path. `kind` is `environment` or `toolset`; `host_source` is shell-quoted."""
    module = get_module_name(name)
    values = {
        "name": name,
        "kind": kind,
        "module": module,
        "distribution": module.replace("_", "-"),
        "host_source": host_source,
    }
    templates = {
        ".gitignore": "gitignore",
        "README.md": "README.md",
        "pyproject.toml": "pyproject.toml",
        f"src/{module}/__init__.py": f"{kind}/plugin.py",
        f"tests/test_{name}.py": f"{kind}/test.py",
    }
    return {
        path: Template(files(__name__).joinpath(f"{template}.tmpl").read_text(encoding="utf-8")).substitute(values)
        for path, template in templates.items()
    }


def get_module_name(name: str) -> str:
    return f"gym_host_{name}"
