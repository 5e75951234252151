"""A record of the user's own code: a hash of each class and function that a run uses, and the git commit."""

import gc
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import Tensor

from flight.core import code
from flight.core.describe import content_hash, describe, is_resource, stored_name

_FRAMEWORKS = frozenset("flight lightning numpy torch torchmetrics torchvision transformers".split())
_MOST_OBJECTS = 100_000  # that are searched for classes and functions
_MOST_ITEMS = 1000  # of one container
_Code = type | FunctionType


def record(deciding: Iterable[Any], data: Iterable[Any], watching: Iterable[Any]) -> dict[str, Any]:
    """The code of the objects given and of all that they hold or call.

    Except for those that only watch the run, the constants that their code reads are hashed too.
    """
    deciding = list(deciding)
    survey = _Survey(deciding)
    survey.search(deciding, with_values=True)
    survey.search(data, with_values=True)
    survey.search(watching, with_values=False)
    return {**_git(survey.folders), "python": "{}.{}".format(*sys.version_info), "hashes": survey.hashes()}


def edits(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The names of what was changed between two records. What only one of them uses is no edit."""
    before, now = old["hashes"], new["hashes"]
    pairs = {name: (set(before[name].split()), set(now[name].split())) for name in before.keys() & now.keys()}
    return sorted(name for name, (a, b) in pairs.items() if a - b and b - a)


class _Survey:
    def __init__(self, roots: list[Any]) -> None:
        # A package that supplies a whole part of the experiment counts as the user's, even if it is installed.
        given = {code.package_of(root if isinstance(root, _Code) else type(root)) for root in roots}
        self._packages = given - _FRAMEWORKS - sys.stdlib_module_names
        self._seen: dict[int, Any] = {}
        self._found: defaultdict[str, set[str]] = defaultdict(set)
        self._attributes: list[tuple[str, str, Any]] = []
        self._assigned: set[str] = set()
        self.folders: dict[Path, None] = {}

    def hashes(self) -> dict[str, str]:
        for owner, name, value in self._attributes:
            if name not in self._assigned:  # or else it is a counter, or a default that an instance replaces
                self._found[f"{owner}.{name}"].add(content_hash(describe(value)))
        return {name: " ".join(sorted(self._found[name])) for name in sorted(self._found)}

    def search(self, roots: Iterable[Any], with_values: bool) -> None:
        self._with_values, self._waiting = with_values, deque(roots)
        limit = len(self._seen) + _MOST_OBJECTS
        while self._waiting and len(self._seen) < limit:
            value = self._waiting.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._waiting.extend(each for each in self._visit(value) if _may_hold_code(each))

    def _visit(self, value: Any) -> Iterable[Any]:
        """Hash a class or a function, and return what a value holds."""
        if isinstance(value, type):
            if self._is_own(value):
                self._found[stored_name(value)].add(self._class(value))
            return value.__bases__
        if isinstance(value, FunctionType):
            if self._is_own(value):
                self._found[value.__name__].add(self._function(value))
            return [*code.closure(value).values(), *code.defaults(value).values()]
        if type(value) in (list, tuple, dict):
            return islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        return () if is_resource(value) else [type(value), *gc.get_referents(value)[:_MOST_ITEMS]]

    def _is_own(self, thing: _Code) -> bool:
        package = code.package_of(thing)
        return package in self._packages or not code.is_library(package)

    def _class(self, kind: type) -> str:
        members = {}
        for name, member in vars(kind).items():
            if functions := [each for each in _functions(member) if self._is_own(each)]:
                members[name] = [self._function(function) for function in functions]
            elif not name.startswith(("__", "_abc_")) and name != "stored_name":
                members[name] = []
                self._waiting.append(member)
                if self._with_values and not (isinstance(member, list | dict | set) and not member):
                    self._attributes.append((stored_name(kind), name, member))
        return content_hash([stored_name(base) for base in kind.__bases__], members)

    def _function(self, function: FunctionType) -> str:
        steps = code.steps(function.__code__)
        self._assigned.update(name for step, name in steps if step == "STORE_ATTR")
        if (path := Path(function.__code__.co_filename)).is_file():
            self.folders[path.parent] = None
        for name, value in code.reads(function):
            if not code.is_constant(value):
                self._waiting.append(value)
            elif self._with_values:
                self._found[name].add(content_hash(describe(value)))
        self._waiting.extend((defaults := code.defaults(function)).values())
        fixed = {name: value for name, value in defaults.items() if code.is_constant(value)}
        return content_hash(describe([steps, fixed]))


def _may_hold_code(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return bool(value)
    return not isinstance(value, int | float | str | bytes | Tensor | CodeType | FrameType | None)


def _functions(member: Any, depth: int = 0) -> Iterator[FunctionType]:
    """The functions behind a member of a class, whatever has wrapped or decorated them."""
    inner: Iterable[Any] = ()
    if isinstance(member, FunctionType):
        yield member
        inner = code.closure(member).values()
    elif isinstance(member, property):
        inner = (member.fget, member.fset)
    elif isinstance(member, staticmethod | classmethod | cached_property):
        inner = [member.func if isinstance(member, cached_property) else member.__func__]
    for each in inner if depth < 4 else ():
        yield from _functions(each, depth + 1)


def _git(folders: Iterable[Path]) -> dict[str, Any]:
    """The commit of the repository that holds the user's code, or else of the working folder."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    for folder in [*islice(folders, 3), None]:
        try:
            lines = subprocess.run(command, cwd=folder, capture_output=True, timeout=10).stdout.splitlines()
        except (OSError, subprocess.TimeoutExpired):
            continue
        if lines and lines[0].startswith(b"# branch.oid ") and not lines[0].endswith(b")"):
            changed = any(not line.startswith(b"#") for line in lines)
            return {"commit": lines[0].split()[-1].decode(), "uncommitted_changes": changed}
    return {"commit": None}
