"""Collects the source text that an environment defined in a script or notebook depends on.

The rest of the script holds the caller's options, and is excluded. So are computed values, such as a port or a
temporary directory, since they differ between runs of the same code.
"""

import ast
import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType

type _Assignment = tuple[str, set[str]]
"""A statement's source text, and the names in it."""


class ScriptSources:
    """`texts` is the source that `component` reaches in `script`, and `modules` the other modules that it uses."""

    def __init__(self, component: type, script: ModuleType) -> None:
        self.texts: set[str] = set()
        self.modules: set[ModuleType] = set()
        self._globals = vars(script)
        self._assignments: dict[str, list[_Assignment]] = {}
        self._literals: set[str] = set()
        self._nonlocal_names: set[str] = set()
        self._visited_names: set[str] = set()
        self._visited_ids: set[int] = set()
        for source in _read_cells(script):
            self._index_cell(source)
        for cls in component.__mro__:
            self._visit_value(cls)

    def _index_cell(self, source: str) -> None:
        """A later cell's assignments of a name replace those of earlier cells."""
        try:
            tree = ast.parse(source)
        except SyntaxError, ValueError:
            return
        for node in ast.walk(tree):
            if isinstance(node, ast.Nonlocal):
                self._nonlocal_names.update(node.names)
            elif isinstance(node, ast.Constant | ast.UnaryOp | ast.Tuple):
                with suppress(ValueError, TypeError):
                    self._literals.add(_format_immutable(ast.literal_eval(node)))
        lines = source.encode().splitlines()
        assignments: dict[str, list[_Assignment]] = {}
        for name, statement in _find_assignments(tree):
            text = b"\n".join(lines[statement.lineno - 1 : statement.end_lineno]).decode().strip()
            names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            assignments.setdefault(name, []).append((text, names))
        self._assignments |= assignments

    def _visit_name(self, name: str) -> None:
        if name in self._visited_names:
            return
        self._visited_names.add(name)
        self._visit_value(self._globals.get(name))
        for text, names in self._assignments.get(name, ()):
            self.texts.add(text)
            for referenced_name in names:
                self._visit_name(referenced_name)

    def _visit_value(self, value: object) -> None:
        if isinstance(value, classmethod | staticmethod):
            value = value.__func__
        elif isinstance(value, property):
            value = value.fget
        if isinstance(value, ModuleType):
            self.modules.add(value)
        if not isinstance(value, type | FunctionType) or id(value) in self._visited_ids:
            return
        self._visited_ids.add(id(value))
        if value.__module__ != "__main__":
            self.modules.update(filter(None, [sys.modules.get(value.__module__)]))
            if isinstance(value, FunctionType):  # such as the wrapper that `solution()` creates
                for _, captured in _get_captured_values(value):
                    if isinstance(captured, FunctionType) and captured.__module__ == "__main__":
                        self._visit_value(captured)
        elif isinstance(value, type):
            self._visit_name(f"class {value.__name__}")
            members = [member for name, member in vars(value).items() if not name.startswith("__annotate")]
            for member in (*value.__bases__, *members):
                self._visit_value(member)
        elif isinstance(function := inspect.unwrap(value), FunctionType):
            self._visit_function(function)

    def _visit_function(self, function: FunctionType) -> None:
        try:
            self.texts.add(inspect.getsource(function))
        except OSError, TypeError:
            return
        for name in _collect_global_names(function.__code__):
            self._visit_name(name)
        for name, value in _get_captured_values(function):
            self._visit_value(value)
            if name not in self._nonlocal_names and (text := _format_immutable(value)) and text in self._literals:
                self.texts.add(f"{function.__qualname__}.{name} = {text}")


def _read_cells(script: ModuleType) -> Iterable[str]:
    """Return the cells that IPython has run, or else the script's source as one cell."""
    if isinstance(cells := vars(script).get("_ih"), list):
        return cells
    try:
        return [inspect.getsource(script)]
    except OSError, TypeError:
        return []


def _find_assignments(parent: ast.AST, class_name: str | None = None) -> Iterator[tuple[str, ast.stmt]]:
    """Yield each assignment outside functions, with its target's name, or with `class NAME` in a class body."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for target in ast.walk(node):
                if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store):
                    yield f"class {class_name}" if class_name else target.id, node
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            yield from _find_assignments(node, node.name if isinstance(node, ast.ClassDef) else class_name)


def _collect_global_names(code: CodeType) -> Iterator[str]:
    instructions = dis.get_instructions(code)
    yield from (
        instruction.argval for instruction in instructions if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _collect_global_names(constant)


def _get_captured_values(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yield the name and the value of each closure variable and each parameter default of `function`."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            yield name, cell.cell_contents
    yield from ((f"<default {index}>", value) for index, value in enumerate(function.__defaults__ or ()))
    yield from (function.__kwdefaults__ or {}).items()


def _format_immutable(value: object) -> str:
    """Return `ascii(value)` for a scalar or a tuple of scalars, and otherwise an empty string."""
    items = value if type(value) is tuple else (value,)
    return ascii(value) if all(type(item) in (type(None), bool, int, float, str, bytes) for item in items) else ""
