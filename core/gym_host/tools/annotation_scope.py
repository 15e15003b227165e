"""Finding variables in a tool's annotations that are assigned again after its `def`.

Python evaluates annotations when they are first read, so every tool of a loop would get the variable's last value.
"""

import ast
import inspect
import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from types import CodeType, FunctionType

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def find_reassigned_variables(function: FunctionType) -> Mapping[str, str]:
    """Return, by parameter, a reassigned variable that its annotation uses. Empty if there is no source."""
    code = function.__code__
    if not (variables := _analyze_source(code.co_filename, code, sys.maxsize)):
        return variables
    # If the enclosing function is still running, the statements below its current line have not run yet.
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if code in frame.f_code.co_consts:
            latest = frame.f_locals.get(code.co_name)
            is_from_earlier_iteration = latest is not function and getattr(latest, "__code__", None) is code
            return variables if is_from_earlier_iteration else _analyze_source(code.co_filename, code, line)
    return variables


@lru_cache(maxsize=1024)
def _analyze_source(filename: str, code: CodeType, current_line: int) -> Mapping[str, str]:
    """`filename` is part of the cache key, since equal code objects may come from different files."""
    functions, parents = _parse_source("".join(linecache.getlines(filename)))
    if (function := functions.get(code.co_firstlineno)) is None:
        return {}
    reassigned = _find_reassigned_names(function, parents, current_line)
    return {
        parameter.arg: node.id
        for parameter in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)
        if parameter.annotation is not None
        for node in _walk_scope([parameter.annotation])
        if isinstance(node, ast.Name) and node.id in reassigned
    }


@lru_cache(maxsize=4)
def _parse_source(source: str) -> tuple[dict[int, _Function], dict[ast.AST, ast.AST]]:
    """Return the functions by first line, which is that of any decorator, and each node's parent."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the file was edited after its import
        return {}, {}
    functions = {
        node.decorator_list[0].lineno if node.decorator_list else node.lineno: node
        for node in nodes
        if isinstance(node, _FUNCTIONS)
    }
    return functions, {child: node for node in nodes for child in ast.iter_child_nodes(node)}


def _find_reassigned_names(function: _Function, parents: Mapping[ast.AST, ast.AST], current_line: int) -> set[str]:
    """Return the names that the enclosing function or module may bind both before and after it defines `function`."""
    before: list[ast.AST] = []
    after: list[ast.AST] = []
    node: ast.AST = function
    while (parent := parents.get(node)) is not None:
        if isinstance(parent, _LOOPS) and node in parent.body:
            before.append(parent)
            if not function.lineno < current_line <= (parent.end_lineno or 0):
                after.append(parent)
        if not isinstance(parent, ast.ClassDef) and isinstance(node, ast.stmt):
            block = next(value for _, value in ast.iter_fields(parent) if isinstance(value, list) and node in value)
            before += block[: block.index(node)]
            after += [each for each in block[block.index(node) + 1 :] if each.end_lineno < current_line]
        if isinstance(parent, _FUNCTIONS):
            before.append(parent.args)
            break
        node = parent
    return _find_bound_names(before) & _find_bound_names(after)


def _find_bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in _walk_scope(nodes):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ClassDef(name) | ast.alias(asname=str(name)):
                names.add(name)
    return names


def _walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Like `ast.walk`, without the insides of nested scopes and the targets of comprehensions."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef, ast.Lambda)):
            pending += ast.iter_child_nodes(node)
