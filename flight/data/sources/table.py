"""The text and rows of a CSV or TSV file, however a spreadsheet saved it."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from flight.data.checks import printable
from flight.errors import SetupError

MAX_BYTES = 2**29
MAX_ROWS = 5_000_000
DELIMITERS = ("\t", ",", ";", "|")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SEP_LINE = re.compile(r'"?sep=([^\r\n"])"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# What other code pages look like when read as Windows-1252: runs of accents, or a capital or a sign
# inside a word.
_NOT_WESTERN = re.compile(r"[À-ÿ]{3}|[a-z][À-ÖØ-ÞŠŽŒŸ]|[A-Za-z][ƒ†‡ˆ‰˜¡-¬¯±³¸¹¼-¿][a-z]|[ƒˆ˜‚¤¦¨¬¯¸]")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


def read_text(path: Path, encoding: str | None) -> tuple[str, bool]:
    """The file's text, and whether Windows-1252 was assumed for it."""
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
    stated = encoding if encoding is not None else _evident_encoding(content)
    try:
        text, assumed = content.decode(stated or "utf-8"), False
    except (LookupError, TypeError):
        raise SetupError(f"data.encoding={encoding} is unknown. Use one such as utf-8 or cp1252.") from None
    except UnicodeError as error:
        text, assumed = content.decode("cp1252", "replace"), True
        if stated or "\ufffd" in text or _UTF8_LETTER.search(content):
            before = content[: getattr(error, "start", 0)].decode(stated or "utf-8", "replace")
            raise encoding_doubt(path, _row_after(before), f"is not {stated or 'UTF-8'} text") from None
    if "\0" in text:
        raise encoding_doubt(path, _row_after(text.partition("\0")[0]), "is not text")
    return text.translate(_INVISIBLE), assumed


def looks_western(name: str) -> bool:
    """Whether text that was read as Windows-1252 is likely to have been written in it."""
    return not _NOT_WESTERN.search(name)


def encoding_doubt(path: Path, row: int, cause: str) -> SetupError:
    return SetupError(
        f"The encoding of {printable(path)} is in doubt: row {row} {cause}. Save it as CSV UTF-8, "
        "or set data.encoding, such as cp1252, cp1250, cp1251, mac_roman, shift_jis or gbk."
    )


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


def _cell(text: str) -> str:
    text = text.strip()
    # ="007" is how exports keep Excel from turning text into a number.
    return text[2:-1] if len(text) > 2 and text.startswith('="') and text.endswith('"') else text


def _evident_encoding(content: bytes) -> str | None:
    for mark, name in _MARKS:
        if content.startswith(mark):
            return name
    opening = content[:200]
    for name, high_bytes in (("utf-16-le", opening[1::2]), ("utf-16-be", opening[::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return name
    return None


def _row_after(text: str) -> int:
    return len(re.findall(r"\r\n?|\n", text)) + 1


def _too_large(path: Path, limit: str) -> SetupError:
    return SetupError(f"{printable(path)} is over the limit of {limit} for a manifest. List fewer images.")
