"""What each line of a function reads and writes, for code without source, as from `python -c` or `exec`."""

import dis
from collections.abc import Iterator
from itertools import groupby
from types import CodeType
from typing import NamedTuple

from flight.core.usercode.source import Name

_NAMED = ("_ATTR", "_METHOD", "_GLOBAL", "_DEREF")
_OPERANDS = {"POP_TOP": 1, "STORE_SUBSCR": 2, "STORE_SLICE": 3}  # the object, and the parts of its key
_ESCAPES = ("JUMP", "STORE_FAST", "FOR_ITER", "YIELD")


class Line(NamedTuple):
    """`written` is what a line assigns to or calls a method of, or None if its values may go anywhere."""

    read: list[Name]
    written: tuple[Name, ...] | None
    replaces: bool  # it assigns to all of `written`, under no condition


def lines(code: CodeType, holder: type | None) -> Iterator[Line]:
    own, branched = code.co_varnames[0] if holder and code.co_argcount else None, False
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    for _, group in groupby(dis.get_instructions(code), lambda step: line_at.get(step.offset)):
        steps = list(group)
        if [step.argval for step in steps[-2:]] == [None, None] and steps[-1].opname == "RETURN_VALUE":
            steps = steps[:-2] if steps[-2].opname == "LOAD_CONST" else steps  # the end of the function
        named = [
            (step, _name(step, before, own, holder))
            for before, step in zip([None, *steps], steps, strict=False)
            if step.opname.endswith(_NAMED) and isinstance(step.argval, str)
        ]
        read = [name for step, name in named if step.opname.startswith("LOAD")]
        stored = [name for step, name in named if step.opname.startswith("STORE")]
        target = _changed_in_place(steps)
        changed = [name for step, name in named if step in target][:1]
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
    if before is not None and ("LOAD_FAST" in before.opname or before.opname == "LOAD_DEREF"):
        # Python 3.13 joins two steps on variables in one.
        variable = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
        return Name(step.argval, holder if variable == own else "variable" if holder else "other")
    return Name(step.argval, "other")


def _changed_in_place(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """The steps of a call that is made for its effect, or those that give the object of `object[key] = value`."""
    ends = [index for index, step in enumerate(steps) if step.opname in _OPERANDS]
    if not ends:
        return []
    before, operands = steps[: ends[-1]], _OPERANDS[steps[ends[-1]].opname]
    if before and before[-1].opname.startswith(("ROT_", "SWAP")):  # `+=`, whose line begins with the object
        return before
    return before[_start(before, operands) : _start(before, operands - 1)]


def _start(steps: list[dis.Instruction], values: int) -> int:
    """Where the steps begin that leave the last so many values on the stack."""
    index = len(steps)
    while index and values > 0:
        index -= 1
        values -= dis.stack_effect(steps[index].opcode, steps[index].arg, jump=False)
    return index
