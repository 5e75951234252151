"""Pieces of the generated pages."""

import textwrap
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False)


def page(source: str, blocks: Iterable[str]) -> str:
    notice = f"<!-- `make reference` writes this page from {source}. Do not edit it. -->"
    return "\n\n".join([*filter(None, blocks), notice]) + "\n"
