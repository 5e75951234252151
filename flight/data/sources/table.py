"""The text and rows of a CSV or TSV file, however a spreadsheet saved it."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from flight.data.checks import printable
from flight.errors import SetupError

MAX_BYTES = 2**29
MAX_ROWS = 5_000_000
DELIMITERS = ("\t", ",", ";", "|")
ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 shift_jis gbk".split()
_SEP_LINE = re.compile(r'"?sep=([^\r\n"])"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
Rows = list[tuple[int, list[str]]]


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """The file's text, and the encoding that it was read in: the one given, else the one found."""
    try:
        if not path.is_file():
            raise SetupError(f"{printable(path)} is not a file. Name a CSV or TSV file.")
        if path.stat().st_size > MAX_BYTES:
            raise _too_large(path, f"{MAX_BYTES // 2**20} MiB")
        content = path.read_bytes()
    except OSError as error:
        raise SetupError(
            f"Cannot read {printable(path)} ({error.strerror}). Check its permissions."
        ) from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise SetupError(f"{printable(path)} is a workbook or an archive. Save the table as CSV UTF-8.")
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_ROWS:
        raise _too_large(path, f"{MAX_ROWS:,} rows")
    encoding = _found_encoding(content, path) if encoding is None else encoding
    try:
        text = content.decode(encoding)
    except (LookupError, TypeError):
        raise SetupError(f"data.encoding={encoding} is unknown. Use one such as utf-8 or cp1252.") from None
    except UnicodeError as error:
        before = content[: getattr(error, "start", 0)].decode(encoding, "replace")
        raise _encoding_doubt(path, f"row {_row_after(before)} is not {encoding} text") from None
    if "\0" in text:
        row = _row_after(text.partition("\0")[0])
        raise _encoding_doubt(path, f"row {row} is not text")
    return text.translate(_INVISIBLE), encoding


def delimiters(text: str) -> tuple[str, ...]:
    """The delimiter that Excel's opening `sep=` line names, or else all the usual ones."""
    line = _SEP_LINE.match(text)
    return (line[1],) if line else DELIMITERS


def rows(text: str, delimiter: str, path: Path, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The number and the trimmed cells of each row that is not empty, without blank cells at its end."""
    lines = io.StringIO(text, newline=None)
    number = 0
    try:
        for number, row in enumerate(
            csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1
        ):
            cells = [_cell(cell) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells
    except csv.Error as error:
        raise SetupError(
            f"{printable(path)}, row {number + 1}: {printable(error)}. "
            "Look for a stray or unclosed quotation mark."
        ) from None


def cells_of(body: Rows, column: int) -> list[str]:
    return [cells[column] if column < len(cells) else "" for _, cells in body]


def _cell(text: str) -> str:
    text = text.strip()
    # ="007" is how exports keep Excel from turning text into a number.
    return text[2:-1] if len(text) > 2 and text.startswith('="') and text.endswith('"') else text


def _found_encoding(content: bytes, path: Path) -> str:
    # chardet takes a short file with a Ctrl-Z for binary, and one whose first column is BMI for a bitmap.
    sample = (b"\n\n" if content[:2].isalpha() else b"") + content.replace(b"\x1a", b" ")
    found = chardet.detect(
        sample, include_encodings=ENCODINGS, max_bytes=len(sample) or 1, compat_names=False
    )
    if found["encoding"] is None:
        raise _encoding_doubt(path, "it does not look like text")
    return found["encoding"]


def _encoding_doubt(path: Path, cause: str) -> SetupError:
    return SetupError(
        f"The encoding of {printable(path)} is in doubt: {cause}. Save it as CSV UTF-8, "
        "or set data.encoding, such as cp1252, cp1250, cp1251, mac_roman, shift_jis or gbk."
    )


def _row_after(text: str) -> int:
    return len(re.findall(r"\r\n?|\n", text)) + 1


def _too_large(path: Path, limit: str) -> SetupError:
    return SetupError(f"{printable(path)} is over the limit of {limit} for a manifest. List fewer images.")
