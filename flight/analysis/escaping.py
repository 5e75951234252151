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
