"""Reading and checking JSON Lines files."""

import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flight.errors import SetupError, check_choice, nearest

KEYS = {
    "classification": ("text", "label"),
    "question_answering": ("context", "question", "answer", "answer_start"),
    "generation": ("source", "target"),
}
_NUMBERS = ("label", "answer_start")
# Not str.splitlines: JSON lets a string hold other separators, such as U+2028.
_LINE_END = re.compile(r"\r*\n|\r")


@dataclass(frozen=True)
class Row:
    """One checked example. `place` names its file and line."""

    task: str
    values: dict[str, Any]
    place: str

    def __getitem__(self, key: str) -> Any:
        return self.values[key]


def read_rows(path: str | os.PathLike[str], task: str | None = None) -> list[Row]:
    """Read and check the examples in a JSON Lines file, which holds one JSON object on each line.

    Other keys than the task's are ignored, and so are byte-order marks and blank lines.

    Args:
        path: The file to read.
        task: "classification" needs the keys `text` and `label`. "question_answering" needs `context`, `question`,
            `answer` and `answer_start`. "generation" needs `source` and `target`. By default the first row's keys
            tell the task.

    Returns:
        The rows, from which a `LabelledSet`, an `AnswerSet` or a `PairSet` is made.
    """
    if task is not None:
        check_choice("task", task, KEYS)
    rows = []
    for number, raw in enumerate(_LINE_END.split(_decode(Path(path))), start=1):
        if line := raw.lstrip("\ufeff").strip():  # files that were joined have a mark where each began
            place = f"{path}, line {number}"
            found = _parse(line, place)
            task = task or _task_of(found, place)
            rows.append(_checked(found, task, place))
    if not rows:
        raise SetupError(f"{path} holds no examples: write one JSON object on each line.")
    return rows


def _decode(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check data.root and data.tasks.") from None
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(error.object[: error.start].decode(error.encoding, "replace")))
        raise SetupError(
            f"{path}, line {line}: not valid {error.encoding.upper()}. Save the file as UTF-8."
        ) from None


def _parse(line: str, place: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise SetupError(f"{place}: the key {key!r} appears twice. Keep one.")
        return found

    try:
        found = json.loads(line, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise SetupError(
            f"{place}: not valid JSON at column {error.colno} ({error.msg}). "
            "Write one whole JSON object on each line, in UTF-8."
        ) from None
    if not isinstance(found, dict):
        raise SetupError(
            f"{place}: not a JSON object. Write one {{...}} on each line, with no list around them."
        )
    return found


def _task_of(found: dict[str, Any], place: str) -> str:
    fitting = [task for task, keys in KEYS.items() if found.keys() >= set(keys)]
    if len(fitting) > 1:
        raise SetupError(f"{place}: the keys fit {' and '.join(fitting)}. Set this data set's `task`.")
    if not fitting:
        wanted = "; ".join(f"{', '.join(keys)} for {task}" for task, keys in KEYS.items())
        raise SetupError(f"{place}: the keys {list(found)} fit no task. Use {wanted}.")
    return fitting[0]


def _checked(found: dict[str, Any], task: str, place: str) -> Row:
    values: dict[str, Any] = {}
    for key in KEYS[task]:
        if key not in found:
            wanted = ", ".join(KEYS[task])
            odd = " Check the spelling of its keys." if nearest(key, found.keys() - set(KEYS[task])) else ""
            raise SetupError(f"{place}: the key {key!r} is missing. A row of {task} needs {wanted}.{odd}")
        values[key] = (_whole_number if key in _NUMBERS else _text)(found[key], f"{place}: {key}")
    if task == "question_answering":
        context, answer, start = values["context"], values["answer"], values["answer_start"]
        if not context.startswith(answer, start):
            raise SetupError(
                f"{place}: at answer_start={start} the context reads "
                f"{context[start : start + len(answer)]!r}, not {answer!r}. Count Unicode characters from 0."
            )
    return Row(task, values, place)


def _whole_number(value: Any, name: str) -> int:
    if type(value) is float and value.is_integer():  # as pandas writes a column that once had gaps
        value = int(value)
    if type(value) is not int or value < 0:
        raise SetupError(f"{name} is {json.dumps(value)[:60]}. Use a whole number from 0, without quotes.")
    return value


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise SetupError(f"{name} is {json.dumps(value)[:60]}. Give some text in quotes, or remove the row.")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise SetupError(f"{name} holds half of a surrogate pair, which is no character. Remove it.")
    return value
