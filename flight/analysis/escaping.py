"""Keeping names as plain text in LaTeX, Markdown and spreadsheets."""

import re
import unicodedata

from flight.errors import SetupError

# Every replacement works in LaTeX's default font encoding, with no package.
LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # After the `\\` that ends the row above, a bare [ or * would be read as its argument.
    **{character: f"{{{character}}}" for character in "[]*"},
    **{character: f"${character}$" for character in "<>|"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "µ": r"$\mu$",
    "–": "--",
    "—": "---",
}
LATEX_LETTERS = set("ßæÆœŒøØłŁ")
LATEX_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
LATEX_GREEK = set("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ")


def latex(name: str) -> str:
    plain = unicodedata.normalize("NFC", " ".join(name.split())).replace(" >= ", " ≥ ").replace(" <= ", " ≤ ")
    # Two hyphens would become a dash.
    return "{}".join(
        "".join(_latex_character(character, name) for character in piece)
        for piece in re.split("(?<=-)(?=-)", plain)
    )


def _latex_character(character: str, name: str) -> str:
    if character in LATEX:
        return LATEX[character]
    if " " <= character <= "~" or character in LATEX_LETTERS:
        return character
    if character in LATEX_GREEK:
        letter = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{letter.title() if character.isupper() else letter.lower()}$"
    base, *accents = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in LATEX_ACCENTS:
        return f"\\{LATEX_ACCENTS[accents[0]]}{{{base}}}"
    raise SetupError(f"pdflatex cannot set {character!r} in {name!r}. Rename it, or use another format.")


def markdown(name: str) -> str:
    # An underscore inside a word, as in multi_krum, is already literal, and so is a spaced < or >.
    return re.sub(r"[\\`*|$~\[\]&]|<(?![= ])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(name.split()))


def spreadsheet(name: str) -> str:
    """Put an apostrophe before what a spreadsheet would take for a formula, a number, a date or a flag."""
    is_text = name[:1].isalpha() and name.lower() not in ("true", "false")
    return name if is_text or not name else f"'{name}"
