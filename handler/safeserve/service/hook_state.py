"""Whether a file's input_fn could leave a value for its output_fn anywhere but in the request's own context.

SageMaker's toolkits run one request at a time, so a file that was written for them may rely on that. Whatever is not
plainly free of shared state counts as having some, which costs throughput and never an answer.
"""

import ast
import inspect
import logging
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

_UNCHANGING = (str, bytes, int, float, type(None), range, re.Pattern, PurePath, logging.Logger)
# Each can store a value where no variable shows it.
_STORES = {
    *("globals", "vars", "setattr", "exec", "eval", "open", "putenv", "environ", "modules", "__dict__"),
    *("write_text", "write_bytes", "save", "dump", "to_csv", "to_json", "to_pickle", "connect"),
    *("savetxt", "savez", "tofile", "builtins"),
}
_LOOKUPS = ("get", "items", "keys", "values", "index")
_CHANGES = ("update", "setdefault", "append", "extend", "insert", "add")


def may_share_state(module: ModuleType, path: Path) -> bool:
    hooks = [getattr(module, name, None) for name in ("input_fn", "output_fn")]
    if not all(hooks):
        return False
    tree = ast.parse(path.read_bytes())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    return not all(_is_inert(hook, module, path.parent) for hook in hooks) or any(
        any(_signs_of_state(function, module, path.parent)) for function in functions
    )


def sets_a_global(path: Path, function: str) -> bool:
    """Whether that function assigns to a variable at the top of the file, or fills one."""
    statements = ast.parse(path.read_bytes()).body
    functions = [each for each in statements if isinstance(each, ast.FunctionDef)]
    top = {name for each in statements if each not in functions for name in _assigned(each)}
    for found in (each for each in functions if each.name == function):
        outer = top - _assigned(found)
        for node in ast.walk(found):
            match node:
                case ast.Global():
                    return True
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) if _root_name(node) in outer:
                    return True
                case ast.Attribute(attr=name) if name in _CHANGES and _root_name(node) in outer:
                    return True
    return False


def _assigned(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    variables = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return variables | {node.name for node in nodes if isinstance(node, ast.ClassDef)}


def _signs_of_state(function: ast.AST, module: ModuleType, folder: Path) -> Iterator[bool]:
    nodes = list(ast.walk(function))
    looked_up = {table for node in nodes for table in _looked_up(node)}
    imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    for node in nodes:
        match node:
            case ast.Global() | ast.Nonlocal():
                yield True
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in _STORES:
                yield True
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield _root_name(node) in {*vars(module), *imported}
            case ast.Name(id=name) if name in vars(module):
                value = vars(module)[name]
                yield not (_is_inert(value, module, folder) or (node in looked_up and _is_flat_table(value)))
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                yield any(folder.glob(f"{name.partition('.')[0]}*"))


def _looked_up(node: ast.AST) -> list[ast.expr]:
    """What this node only reads from, as in LABELS[key], LABELS.get(key) and key in LABELS."""
    match node:
        case ast.Subscript(value=table, ctx=ast.Load()):
            return [table]
        case ast.Attribute(value=table, attr=name) if name in _LOOKUPS:
            return [table]
        case ast.Compare(comparators=tables):
            return tables
    return []


def _root_name(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_inert(value: Any, module: ModuleType, folder: Path) -> bool:
    """A constant, a plain function of this file, whose body is judged too, or a part of an installed library."""
    if isinstance(value, FunctionType) and value.__globals__ is vars(module):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return not value.__closure__ and not vars(value) and _is_constant(defaults)
    if inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value):
        home = inspect.getmodule(value)
        if home is None or getattr(value, "__module__", None) == module.__name__:
            return False
        places = [getattr(home, "__file__", None), *getattr(home, "__path__", ())]  # A bare folder has no file.
        return not any(place and Path(place).is_relative_to(folder) for place in places)
    return _is_constant(value)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) in (tuple, frozenset) else isinstance(value, _UNCHANGING)


def _is_flat_table(value: Any) -> bool:
    if type(value) is dict:
        return _is_constant(tuple(value.items()))
    return type(value) in (list, set) and _is_constant(tuple(value))
