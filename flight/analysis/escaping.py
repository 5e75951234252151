"""Keeping names as plain text in LaTeX, Markdown and spreadsheets."""

import re
import unicodedata
from typing import NoReturn

from pylatexenc import latexencode

from flight.errors import SetupError

# Half of pylatexenc's table needs a package, as Cyrillic does. These work in LaTeX's default font encoding.
_NO_PACKAGE = re.compile("[ -~ßæÆœŒøØłŁΑ-Ωα-ω±≥≤–—]")
_CHARACTERS = {
    **{
        code: text
        for code, text in latexencode.get_builtin_uni2latex_dict().items()
        if _NO_PACKAGE.match(chr(code))
    },
    # After the `\\` that ends the row above, a bare [ or * would be read as its argument.
    **{ord(character): f"{{{character}}}" for character in "[]*"},
    ord("|"): "$|$",
    ord('"'): r"\texttt{\char34}",
    ord("`"): r"\`{}",
    0x7F: "",  # Delete is invisible, and pylatexenc would pass it on to stop pdflatex
    ord("×"): r"$\times$",
    ord("µ"): r"$\mu$",
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_SHOWN_WHOLE = re.compile("0|-?[1-9][0-9]{0,10}")  # longer ones are shown as 1.23E+11
_WORD = re.compile(
    r"_|[^\W\d]{4}"
)  # shorter runs of letters may belong to a number or a time, as in 1e5 or 3pm
_MONTH = re.compile(
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t(ember)?)?|oct(ober)?|(nov|dec)(ember)?",
    re.IGNORECASE,
)


def latex(name: str) -> str:
    def refuse(character: str) -> NoReturn:
        raise SetupError(f"pdflatex cannot set {character!r} in {name!r}. Rename it, or use another format.")

    encoder = latexencode.UnicodeToLatexEncoder(
        conversion_rules=[
            latexencode.UnicodeToLatexConversionRule(latexencode.RULE_CALLABLE, _dash_or_accent),
            latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, _CHARACTERS),
        ],
        unknown_char_policy=refuse,
        unknown_char_warning=False,
    )
    return encoder.unicode_to_latex(" ".join(name.split()).replace(" >= ", " ≥ ").replace(" <= ", " ≤ "))


def _dash_or_accent(text: str, position: int) -> tuple[int, str] | None:
    if text.startswith("--", position):  # two hyphens would become a dash
        return 1, "-{}"
    # pylatexenc lacks letters such as ǎ and ỹ, and gives ű the wrong accent.
    base, *accents = list(unicodedata.normalize("NFD", text[position]))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return 1, f"\\{_ACCENTS[accents[0]]}{{{base}}}"
    return None


def markdown(name: str) -> str:
    # An underscore inside a word, as in multi_krum, is already literal, and so is a spaced < or >.
    return re.sub(r"[\\`*|$~\[\]&]|<(?![= ])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(name.split()))


def spreadsheet(name: str) -> str:
    """Put an apostrophe before what a spreadsheet would take for a formula, a number, a date or a flag."""
    is_text = name[:1].isalpha() and name.lower() not in ("true", "false")
    return name if is_text or not name else f"'{name}"


def class_cell(name: str) -> str:
    """The same for a class, which programs compare with true labels: what a spreadsheet shows unchanged stays bare."""
    if _SHOWN_WHOLE.fullmatch(name) or (name[:1].isdigit() and _WORD.search(_MONTH.sub("", name))):
        return name
    is_date = _MONTH.match(name) and re.fullmatch(r"[\W\d]+", _MONTH.sub("", name, count=1))
    return f"'{name}" if is_date else spreadsheet(name)
