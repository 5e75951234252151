"""Tells from the source of the user's code whether a visit can use what an earlier one left in a place.

A change is harmless if the value is only a record, if each visit sets it before using it, or if it is a cache.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

from flight.core.callback import Callback
from flight.core.flavours import lightning_of
from flight.core.rule import ClientRule
from flight.core.seeding import GENERATORS
from flight.core.usercode import bytecode, source
from flight.core.usercode.contents import holds_numbers
from flight.core.usercode.reach import Code, Place, Reach, is_own
from flight.core.usercode.source import Name, Scope

# The hooks of a visit, in order. Any other method that flight or Lightning calls counts as part of a step.
_VISIT = """on_weights_received on_receive setup configure_optimizers on_fit_start on_train_start on_train_epoch_start
get_batch __getitems__ __getitem__ on_batch on_train_batch_start training_step * adjust_gradients on_send
after_aggregate""".split()
_QUERIES = ("on_query", "test_step", "validation_step")
_CALLED = ("__call__", "__next__", "__len__", "encode", "project", "represent", "probe_inputs", *_VISIT)
_ELSEWHERE = "__init__ __post_init__ __new__ __repr__ __str__ __getstate__ __setstate__ __reduce__".split()
_BEFORE_VISITS = ("prepare", "setup", "state_bytes", "settings")  # of a rule
_RESTORING = ("on_fit_start", "on_round_start", "load_state_dict")  # of a callback
_RESETS = "clear reset seed manual_seed set_state setstate zero_ copy_ fill_ load_state_dict".split()
_FIXED = ("device", "dtype", "shape")  # attributes that are the same in every visit
_DRAWS = re.compile(r"(?!.*seed).*\b(rand|normal_|uniform|choice|shuffle|permutation|rng\b)")
_DEEPEST = 12  # calls

Into = tuple[Name, ...] | None  # where a value goes, or None if it may go anywhere
Entry = tuple[Name, str | None]  # a whole place, or one entry of it by the text of its key


class _Use(NamedTuple):
    name: Name
    into: Into
    stale: bool = True  # the visit has not set it before


class _Write(NamedTuple):
    name: Name
    kind: str  # "grow" from the old value, "change", or under a condition "fill", or "capture" of a visit's values


class Flow:
    """Follows a visit through the user's hooks, and through whatever they call.

    Attributes:
        read: The names that a visit may read before it sets them.
        telling: Those of them that are more than a record, and the names into which their values may go.
        written: The names that a visit, or a callback before one, may write to.
    """

    def __init__(self, reach: Reach) -> None:
        self._uses: list[_Use] = []
        self._writes: list[_Write] = []
        self._set: set[Entry] = set()
        self._followed: dict[tuple[FunctionType, bool], set[Entry]] = {}
        self._by_name: dict[str, list[Code]] = {}
        for code in reach.code:
            self._by_name.setdefault(code.name, []).append(code)
        self._follow(code for code in reach.code if code.name in _RESTORING and _is(code.holder, Callback))
        self._restored = [write for write in self._writes if write.kind != "grow"]
        self._uses, self._writes, self._set, self._followed = [], [], set(), {}
        called = [code for code in reach.code if code.function in reach.held or _is_called(code)]
        self._follow(sorted((code for code in called if code.name not in _QUERIES), key=_turn))
        # A query begins without `on_receive`, so it finds in a rule what the last visit left.
        self._set, self._followed = {entry for entry in self._set if not _is(entry[0].of, ClientRule)}, {}
        self._follow(code for code in called if code.name in _QUERIES)
        self._uses = list(dict.fromkeys(self._uses))
        self.read = {use.name.text for use in self._uses if use.stale}
        leaving = [use for use in self._uses if use.stale and (use.into is None or {*use.into} - {use.name})]
        self.telling = {name.text for use in leaving for name in (use.name, *(use.into or ()))}
        self.written = {write.name.text for write in (*self._writes, *self._restored)}

    def carries(self, place: Place, changed: Sequence[Place]) -> bool:
        """Whether results can depend on the change in one of the places that have changed."""
        return self._matters(place, changed) and not self.is_cache(place)

    def is_cache(self, place: Place) -> bool:
        kinds, value = {write.kind for write in self._writes if write.name.means(place)}, place.value
        moves = isinstance(value, (*GENERATORS, Iterator)) and not hasattr(value, "seek")  # a file does not
        if not kinds or kinds & {"change", "grow"} or moves:
            return False
        return "capture" not in kinds or not holds_numbers(value)

    def is_written(self, place: Place) -> bool:
        return any(write.name.means(place) for write in (*self._writes, *self._restored))

    def is_restored(self, place: Place) -> bool:
        """Whether a callback sets it when a run continues or a round starts."""
        return any(write.name.means(place) for write in self._restored)

    def _matters(self, start: Place, changed: Sequence[Place]) -> bool:
        """Whether its value can get, through any of the changed places, to somewhere that is no mere record."""
        reached = [start]
        for place in reached:
            for use in (
                use for use in self._uses if (use.stale or place is not start) and use.name.means(place)
            ):
                if use.into is None or isinstance(place.value, GENERATORS):
                    return True
                for name in use.into:
                    if not (records := [other for other in changed if name.means(other)]):
                        return True
                    reached += [other for other in records if other not in reached]
        return False

    def _follow(self, codes: Iterable[Code], caller: Scope | None = None) -> None:
        start = Scope(conditional=caller.conditional, depth=caller.depth + 1) if caller else Scope()
        for code in codes:
            key, inner, before = (code.function, start.conditional), code.function.__code__, set(self._set)
            if key in self._followed or start.depth > _DEEPEST:
                self._set |= self._followed.get(key, set())
                continue
            self._followed[key] = set()
            own = inner.co_varnames[0] if code.holder and inner.co_argcount else None
            nodes = source.definitions(code.function)
            for node in nodes:
                scope = replace(start, holder=code.holder, own=own, variables=source.variables(node) - {own})
                self._block([ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body, scope)
            for line in () if nodes else bytecode.lines(inner, code.holder):
                self._line(line, start)
            self._followed[key] = self._set - before

    def _line(self, line: bytecode.Line, scope: Scope) -> None:
        """Coarser than a statement: no write counts as a cache's."""
        for name in line.read:
            self._uses.append(_Use(name, line.written, self._is_stale(name)))
            self._call(name.text, scope)
        self._writes += [_Write(name, "change" if line.replaces else "grow") for name in line.written or ()]
        self._set |= {(name, None) for name in line.written or () if line.replaces}

    def _call(self, name: str, scope: Scope) -> None:
        if name not in _ELSEWHERE:
            self._follow(self._by_name.get(name, ()), scope)

    def _block(self, statements: Sequence[ast.stmt], scope: Scope) -> None:
        for node in statements:
            self._statement(node, scope)
            if isinstance(node, ast.If | ast.Try) and any(isinstance(n, ast.Return) for n in ast.walk(node)):
                scope = replace(scope, conditional=True)

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        if isinstance(node, ast.If):
            self._read(node.test, scope, scope.destinations([*node.body, *node.orelse]))
            self._either([node.body, node.orelse], scope)
        elif isinstance(node, ast.Try):
            self._block([*node.body, *node.orelse], scope)
            self._either([[], *(handler.body for handler in node.handlers)], scope)
            self._block(node.finalbody, scope)
        elif isinstance(node, ast.For | ast.While | ast.With | ast.FunctionDef):
            for part in (part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.stmt)):
                self._read(part, scope, None)
            if isinstance(node, ast.For):
                scope = replace(scope, counters=scope.counters | source.variables(node.target))
            self._block([*node.body, *getattr(node, "orelse", ())], scope)
        elif source.targets(node):
            self._assign(node, scope)
        else:
            self._read(node, scope, scope.destinations([node]))

    def _either(self, branches: Sequence[Sequence[ast.stmt]], scope: Scope) -> None:
        before, outcomes = self._set, []
        for branch in branches:
            self._set = set(before)
            self._block(branch, replace(scope, conditional=True))
            outcomes.append(self._set)
        self._set = set.intersection(*outcomes)

    def _assign(self, node: Any, scope: Scope) -> None:
        """An assignment, or a call of a method for its effect."""
        method = node.value.func.attr if type(node) is ast.Expr else None  # type: ignore[attr-defined]
        into = scope.destinations([node])
        values = (
            [*node.value.args, *node.value.keywords]
            if method
            else [getattr(node, "value", None) or ast.Pass()]
        )
        given = [part for value in values for part in ast.walk(value)]
        for value in values:
            self._read(value, scope, into)
        for target in source.targets(node):
            names = list(scope.chain(target))
            for part in ast.walk(target):
                arguments = [part.slice] if isinstance(part, ast.Subscript) else getattr(part, "args", ())
                for argument in arguments if isinstance(part, ast.Subscript | ast.Call) else ():
                    self._read(argument, scope, into)
            if method:
                self._call(method, scope)
            if method and method not in _RESETS:  # a generator's method may change its argument
                self._uses += [_Use(name, into, self._is_stale(name)) for name in names]
            grows = isinstance(node, ast.AugAssign) or any(scope.name(part) in names[:1] for part in given)
            draws = any(_DRAWS.match(ast.unparse(value)) for value in values)
            kind = "grow" if grows else "change" if draws else _kind(target, given, scope)
            self._writes += [_Write(name, kind) for name in names]
            if not grows and method in (None, *_RESETS):
                self._set |= {(name, scope.key(target)) for name in names[:1]}

    def _read(self, node: ast.AST, scope: Scope, into: Into, key: str | None = None) -> None:
        parts, name = list(ast.iter_child_nodes(node)), scope.name(node)
        if isinstance(node, ast.Attribute) and node.attr in _FIXED and scope.name(node.value):
            return
        if isinstance(node, ast.Subscript):
            self._read(node.value, scope, into, ast.unparse(node.slice))
            parts = [node.slice]
        elif isinstance(node, ast.Call) and (method := scope.name(node.func)) and method.of == "variable":
            self._call(method.text, scope)  # as in `x.sum()`, which reads no attribute `sum` of the user's
            parts = [*ast.iter_child_nodes(node.func), *parts[1:]]
        elif name:
            self._uses.append(_Use(name, into, self._is_stale(name, key)))
            self._call(name.text, scope)
        for part in parts:
            self._read(part, scope, into)

    def _is_stale(self, name: Name, key: str | None = None) -> bool:
        return not any(entry in (None, key) and name.is_like(other) for other, entry in self._set)


def _is(holder: Any, kind: Any) -> bool:
    return isinstance(holder, type) and issubclass(holder, kind)


def _is_called(code: Code) -> bool:
    """Whether flight, Lightning or torch may call a method in a visit."""
    if code.holder is None or code.name in _ELSEWHERE:
        return False
    if _is(code.holder, ClientRule | Callback):
        return (
            _is(code.holder, ClientRule)
            and hasattr(ClientRule, code.name)
            and code.name not in _BEFORE_VISITS
        )
    bases = (base for base in code.holder.__mro__ if not is_own(base))
    return code.name in _CALLED or any(code.name in vars(base) for base in bases)


def _turn(code: Code) -> int:
    return _VISIT.index(code.name if code.name in _VISIT else "*")


def _kind(target: ast.expr, given: Sequence[ast.AST], scope: Scope) -> str:
    """What storing a value with the parts `given` does.

    Under a condition, a data set or a helper fills a cache. So does a hook, if the value follows from the key.
    """
    if not scope.conditional:
        return "change"
    if not _is(scope.holder, ClientRule | lightning_of(scope.holder).LightningModule):
        return "fill"
    fixed = {id(node.value) for node in given if isinstance(node, ast.Attribute) and node.attr in _FIXED}
    used = {node.id for node in given if isinstance(node, ast.Name) and id(node) not in fixed}
    key = getattr(target, "slice", None)
    keys = {node.id for node in getattr(key, "elts", [key]) if isinstance(node, ast.Name)}
    is_flag = all(isinstance(node, ast.Constant) for node in given)
    return "capture" if is_flag or (used & {*scope.variables, scope.own}) - keys else "fill"
