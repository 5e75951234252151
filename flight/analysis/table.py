"""A table of results over seeds, and the forms in which it is written."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean, stdev

import pandas as pd

from flight.analysis import directions, escaping
from flight.analysis.measures import NOT_REACHED
from flight.errors import check_count


@dataclass
class Cell:
    values: dict[int, float] = field(default_factory=dict)  # by seed
    gaps: dict[int, str] = field(default_factory=dict)  # why each of the other seeds has none
    marks: dict[int, str] = field(default_factory=dict)  # what is wrong with a value that is counted

    @property
    def remarks(self) -> dict[int, str]:
        return self.gaps | self.marks

    @property
    def mean(self) -> float:
        # Averaging only the seeds that reached a target would flatter the method that often misses it.
        counted = self.values and NOT_REACHED not in self.gaps.values()
        return fmean(self.values.values()) if counted else math.nan

    @property
    def std(self) -> float:
        return math.nan if len(self.values) < 2 or math.isnan(self.mean) else stdev(self.values.values())


@dataclass(frozen=True)
class Column:
    metric: str
    pivot: str
    direction: int
    key: str | None


@dataclass(frozen=True)
class Row:
    label: str
    parts: dict[str, str]
    cells: list[Cell | None]  # None where nothing was run


class Table:
    """A table with the mean, the sample standard deviation and the number of seeds for each experiment.

    `Runs.table` makes one. It prints as Markdown, and a notebook shows it as a table.

    Attributes:
        notes: Sentences that say what was left out, and why.
    """

    def __init__(self, rows: Sequence[Row], columns: Sequence[Column], notes: Sequence[str]) -> None:
        self._rows, self._columns = rows, columns
        self._headings = list(dict.fromkeys(heading for row in rows for heading in row.parts))
        self.notes = list(notes)

    def frame(self) -> pd.DataFrame:
        """Return a frame with one row for each cell of the table, without rounding.

        Its columns are `label`, `metric`, `mean`, `std`, `n` and `gaps`, which says why seeds are missing. A table
        that was made with `columns` also has `column`.
        """
        frame = pd.DataFrame(
            {
                "label": row.label,
                "column": column.pivot,
                "metric": column.metric,
                "mean": cell.mean if cell else math.nan,
                "std": cell.std if cell else math.nan,
                "n": len(cell.values) if cell else 0,
                "gaps": "; ".join(f"seed {seed} {why}" for seed, why in cell.remarks.items())
                if cell
                else "not run",
            }
            for row in self._rows
            for column, cell in zip(self._columns, row.cells, strict=True)
        )
        return frame if self._pivoted else frame.drop(columns="column")

    def csv(self, digits: int = 2) -> str:
        """Return the rows of `frame` as CSV text, in which a number that does not exist is an empty field.

        Args:
            digits: The number of digits after the decimal point.
        """
        check_count("digits", digits, least=0)
        frame = self.frame()
        for name in frame.columns.intersection(["label", "column", "metric"]):
            frame[name] = frame[name].map(escaping.spreadsheet)
        return frame.to_csv(index=False, float_format=f"%.{digits}f", lineterminator="\n").removesuffix("\n")

    def markdown(self, digits: int = 2, bold: bool = False) -> str:
        """Return the table as Markdown text.

        Args:
            digits: The number of digits after the decimal point.
            bold: Whether to print the best mean of each column in bold. Means that print alike are equally good.
        """
        titles = [
            f"{column.metric}: {column.pivot}" if column.pivot else column.metric for column in self._columns
        ]
        head = [escaping.markdown(title) for title in (*(self._headings or ["runs"]), *titles)]
        lines = [head, *self._body(digits, bold, escaping.markdown, " ± ", "**{}**", "–")]
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join(
            f"| {' | '.join(part.ljust(width) for part, width in zip(line, widths, strict=True))} |"
            for line in lines
        )

    def latex(self, digits: int = 2, bold: bool = False) -> str:
        """Return the table as a LaTeX `tabular`, which needs only the package `booktabs`.

        Args:
            digits: The number of digits after the decimal point.
            bold: Whether to print the best mean of each column in bold. Means that print alike are equally good.
        """
        headings = [escaping.latex(heading) for heading in self._headings or ["runs"]]
        lines = [rf"\begin{{tabular}}{{{'l' * len(headings)}{'c' * len(self._columns)}}}", r"\toprule"]
        if self._pivoted:
            spans, rules, end = [""] * len(headings), "", len(headings)
            for metric, members in groupby(self._columns, key=lambda column: column.metric):
                count = len(list(members))
                spans.append(rf"\multicolumn{{{count}}}{{c}}{{{escaping.latex(metric)}}}")
                rules += rf"\cmidrule(lr){{{end + 1}-{end + count}}}"
                end += count
            lines += [" & ".join(spans) + r" \\", rules]
        titles = [
            escaping.latex(column.pivot if self._pivoted else column.metric) for column in self._columns
        ]
        lines += [" & ".join(headings + titles) + r" \\", r"\midrule"]
        body = self._body(digits, bold, escaping.latex, r" $\pm$ ", r"\textbf{{{}}}", "--", minus="$-$")
        lines += [" & ".join(line) + r" \\" for line in body]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])

    def __repr__(self) -> str:
        return "\n".join([self.markdown(), *(f"Note: {note}" for note in self.notes)])

    def _repr_markdown_(self) -> str:
        return "\n".join([self.markdown(), "", *(f"- {escaping.markdown(note)}" for note in self.notes)])

    @property
    def _pivoted(self) -> bool:
        return any(column.pivot for column in self._columns)

    def _body(
        self,
        digits: int,
        bold: bool,
        escape: Callable[[str], str],
        plus_minus: str,
        strong: str,
        dash: str,
        minus: str = "-",
    ) -> list[list[str]]:
        check_count("digits", digits, least=0)
        for key in dict.fromkeys(column.key for column in self._columns if bold and not column.direction):
            warnings.warn(directions.unknown(str(key), "--bold"), stacklevel=3)

        def write(cell: Cell | None, index: int) -> str:
            if cell is None:
                return "not run"
            known = [float(value) for value in (cell.mean, cell.std) if not math.isnan(value)]
            numbers = [
                f"{round(value, digits) + 0.0:.{digits}f}" for value in known
            ]  # the sum turns -0 into 0
            score = plus_minus.join(numbers).replace("-", minus) or dash
            if bold and self._is_best(cell, index, digits):
                score = strong.format(score)
            gaps = "".join(f", {count} {why}" for why, count in Counter(cell.remarks.values()).items())
            return f"{score} (n={len(cell.values)}{gaps})"

        return [
            ([escape(row.parts.get(heading, "")) for heading in self._headings] or [escape(row.label)])
            + [write(cell, index) for index, cell in enumerate(row.cells)]
            for row in self._rows
        ]

    def _is_best(self, cell: Cell, index: int, digits: int) -> bool:
        """Means that print alike are equally good."""
        sign = self._columns[index].direction
        rivals = [
            rival.mean for row in self._rows if (rival := row.cells[index]) and not math.isnan(rival.mean)
        ]
        return bool(sign and rivals) and sign * round(cell.mean, digits) >= max(
            sign * round(mean, digits) for mean in rivals
        )
