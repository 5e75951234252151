"""What each line of a function reads and writes, for code without source, as from `python -c` or `exec`."""

import dis
from collections.abc import Iterator
from itertools import groupby
from types import CodeType
from typing import NamedTuple

from flight.core.usercode.source import Name

_NAMED = ("_ATTR", "_METHOD", "_GLOBAL", "_DEREF")
_ESCAPES = ("JUMP", "STORE_FAST", "FOR_ITER", "YIELD")


class Line(NamedTuple):
    """`written` is what a line assigns to or calls a method of, or None if its values may go anywhere."""

    read: list[Name]
    written: tuple[Name, ...] | None
    replaces: bool  # it assigns to all of `written`, under no condition


def lines(code: CodeType, holder: type | None) -> Iterator[Line]:
    own, branched = code.co_varnames[0] if holder and code.co_argcount else None, False
    for _, group in groupby(
        dis.get_instructions(code), lambda step: step.positions and step.positions.lineno
    ):
        steps = list(group)
        if [step.argval for step in steps[-2:]] == [None, None] and steps[-1].opname == "RETURN_VALUE":
            steps = steps[:-2] if steps[-2].opname == "LOAD_CONST" else steps  # the end of the function
        named = [
            (step, _name(step, before, own, holder))
            for before, step in zip([None, *steps], steps, strict=False)
            if step.opname.endswith(_NAMED)
        ]
        read = [name for step, name in named if step.opname.startswith("LOAD")]
        stored = [name for step, name in named if step.opname.startswith("STORE")]
        ends = [step for step in steps if step.opname in ("POP_TOP", "STORE_SUBSCR")]
        # The object that is changed in place is the first name of the expression that ends so.
        changed = [name for step, name in named if ends and _start(step) == _start(ends[-1])][:1]
        escapes = any(
            step.opname == "RETURN_VALUE" or any(w in step.opname for w in _ESCAPES) for step in steps
        )
        branched = branched or any("JUMP" in step.opname and "IF" in step.opname for step in steps)
        # `self.count += 1` stores through a copy of `self`, so the name that it read says whose it is.
        written = [next((r for r in read if r.text == name.text), name) for name in stored] + changed
        replaces = not (branched or changed or {*written} & {*read})
        yield Line(read, None if escapes or not written else tuple(written), replaces)
    for constant in code.co_consts:
        yield from lines(constant, None) if isinstance(constant, CodeType) else ()


def _name(
    step: dis.Instruction, before: dis.Instruction | None, own: str | None, holder: type | None
) -> Name:
    if step.opname.endswith(("_GLOBAL", "_DEREF")):
        return Name(step.argval)
    if before is not None and before.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return Name(step.argval, holder if before.argval == own else "variable" if holder else "other")
    return Name(step.argval, "other")


def _start(step: dis.Instruction) -> object:
    return step.positions and step.positions.col_offset
