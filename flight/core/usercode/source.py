"""Reads the source of the user's functions: which places a statement names, and which it writes to."""

import ast
import linecache
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CellType, FunctionType, ModuleType

from flight.core.rule import ClientRule
from flight.core.usercode.reach import Place, Reach

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_REPORTS = re.compile(r"print|(logging|logger|log|LOG\w*|warnings)\.\w+")


@dataclass(frozen=True)
class Name:
    """A name as the code spells it.

    Attributes:
        of: None for a global or a closure's variable, the class in which it is an attribute of `self`, "variable"
            for an attribute of a local variable, and "other" for any other attribute.
    """

    text: str
    of: type | str | None = None

    def means(self, place: Place) -> bool:
        owner = place.owner
        if self.text != place.name:
            return False
        if self.of is None or isinstance(owner, CellType):
            return self.of is None and isinstance(owner, ModuleType | CellType)
        if isinstance(self.of, str):
            return self.of == "other" or not isinstance(owner, ClientRule | ModuleType)
        return _related(self.of, owner) if isinstance(owner, type) else isinstance(owner, self.of)

    def is_like(self, other: "Name") -> bool:
        """Whether two spellings may stand for one place. The attributes of unrelated classes do not."""
        if isinstance(self.of, type) and isinstance(other.of, type):
            return self.text == other.text and _related(self.of, other.of)
        return self.text == other.text and (self.of is None) == (other.of is None)


def _related(one: type, other: type) -> bool:
    return one in other.__mro__ or other in one.__mro__


@dataclass(frozen=True)
class Scope:
    """Where in a function a statement stands.

    Attributes:
        own: What a method of `holder` calls `self`.
        conditional: Whether it runs only under a condition.
        depth: How many calls lead here from a hook.
        counters: The variables of the loops around it.
    """

    holder: type | None = None
    own: str | None = None
    variables: frozenset[str] = frozenset()
    conditional: bool = False
    depth: int = 0
    counters: frozenset[str] = frozenset()

    def name(self, node: ast.AST) -> Name | None:
        if isinstance(node, ast.Name):
            return None if node.id in self.variables or node.id == self.own else Name(node.id)
        if isinstance(node, ast.Attribute):
            if isinstance(node.value, ast.Name) and node.value.id == self.own:
                return Name(node.attr, self.holder)
            return Name(node.attr, "variable" if self._starts_local(node.value) else "other")
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            text = getattr(node.args[1], "value", None) if len(node.args) > 1 else None
            return self.name(ast.Attribute(node.args[0], text)) if isinstance(text, str) else None
        return None

    def _starts_local(self, node: ast.AST) -> bool:
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
        return not isinstance(node, ast.Name) or node.id in self.variables

    def chain(self, target: ast.expr) -> Iterator[Name]:
        """The names that lead to a target, the innermost first, such as `seen` in `self.seen.get(key)[0]`."""
        if isinstance(target, ast.Call):
            yield from self.chain(target.func.value) if isinstance(target.func, ast.Attribute) else ()
            return
        if name := self.name(target):
            yield name
        if isinstance(target, ast.Attribute | ast.Subscript):
            yield from self.chain(target.value)

    def key(self, target: ast.expr) -> str | None:
        """The text of the key, if only one entry is set. A loop is taken to set all."""
        if not isinstance(target, ast.Subscript) or isinstance(target.slice, ast.Slice):
            return None
        return None if (key := ast.unparse(target.slice)) in self.counters else key

    def destinations(self, statements: Sequence[ast.stmt]) -> tuple[Name, ...] | None:
        """The places that statements write to, or None if they may do anything else to a result."""
        found: list[Name] = []
        for node in statements:
            call = node.value if isinstance(node, ast.Expr) else None
            reports = isinstance(call, ast.Call) and _REPORTS.fullmatch(ast.unparse(call.func))
            if reports or isinstance(node, ast.Assert | ast.Raise | ast.Pass):
                continue
            names = [next(self.chain(target), None) for target in targets(node)]
            if not names or None in names:
                return None
            found += filter(None, names)
        return tuple(found)


def targets(node: ast.stmt) -> list[ast.expr]:
    """What a statement assigns to, or the object whose method it calls for its effect alone."""
    if isinstance(node, ast.Assign | ast.Delete):
        return [part for target in node.targets for part in getattr(target, "elts", [target])]
    if isinstance(node, ast.AugAssign | ast.AnnAssign):
        return [node.target]
    call = node.value if isinstance(node, ast.Expr) else None
    return [call.func.value] if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) else []


def variables(function: ast.AST) -> frozenset[str]:
    nodes = list(ast.walk(function))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    shared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    return frozenset((stored - shared) | {node.arg for node in nodes if isinstance(node, ast.arg)})


def definitions(function: FunctionType) -> list[Function]:
    """None if there is no source, and several if lambdas share a line."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = _by_first_line(text).get(code.co_firstlineno, [])
    return [node for node in found if getattr(node, "name", "<lambda>") == code.co_name]


@lru_cache(maxsize=64)
def _by_first_line(text: str) -> dict[int, list[Function]]:
    found: dict[int, list[Function]] = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:  # it has been edited since, so it is not the source of what runs
        return found
    for node in ast.walk(tree):
        if isinstance(node, Function):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def calls_on_batches(reach: Reach, name: str) -> bool:
    """Whether the user's code calls an attribute of that name outside any loop."""

    def calls(node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == name:
            return True
        loops = ast.For | ast.ListComp | ast.GeneratorExp
        return not isinstance(node, loops) and any(map(calls, ast.iter_child_nodes(node)))

    return any(calls(node) for code in reach.code for node in definitions(code.function))
