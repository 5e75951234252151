import shutil
import subprocess
from contextlib import suppress

import pytest

from flight import SetupError
from flight.analysis.escaping import latex


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("50%_a&b#c{$}", r"50\%\_a\&b\#c\{\$\}"),
        ("[a]*", "{[}a{]}{*}"),
        ("a---b-c", "a-{}-{}-b-c"),
        ('"a"|!`', r"\texttt{\char34}a\texttt{\char34}$|$!\`{}"),
        (r"\a~b^c", r"{\textbackslash}a{\textasciitilde}b{\textasciicircum}c"),
        ("α  >= 1", r"\ensuremath{\alpha} \ensuremath{\geq} 1"),
        ("Größe", r"Gr\"{o}{\ss}e"),
        ("e\u0301űǎỹ", r"\'{e}\H{u}\v{a}\~{y}"),
        ("2×µ", r"2$\times$$\mu$"),
    ],
)
def test_a_name_is_set_as_it_is_written(name, expected):
    assert latex(name) == expected


@pytest.mark.parametrize("character", "яąþ«ℝ联\x01")
def test_a_character_that_needs_a_package_is_refused(character):
    with pytest.raises(SetupError, match=r"pdflatex cannot set '.+' in 'a.+b'"):
        latex(f"a{character}b")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_every_character_that_is_accepted_compiles_without_a_package(tmp_path):
    lines = []
    for code in range(0x2300):
        with suppress(SetupError):
            lines.append(rf"a\\ {latex(chr(code) * 2 + 'b')}\par")
    assert len(lines) > 400
    (tmp_path / "all.tex").write_text(
        "\n".join([r"\documentclass{article}\begin{document}", *lines, r"\end{document}"])
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    assert "Missing character" not in (tmp_path / "all.log").read_text()
