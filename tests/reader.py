"""A reader of the manual, who does what a page says from top to bottom, in the working directory.

| A block | The reader |
|---|---|
| after a paragraph that says "Save ... as `NAME`" | saves it under that name |
| of `python` | runs it, in one session for the whole page |
| of `sh` | runs its commands; those of `flight` and `python` run in this process, which saves their start-up |
| of `text` | finds its lines, in their order, in what the block before it printed; "..." stands for anything |
| after a comment `<!-- needs WHAT -->` | only checks that it parses, and that `flight train` takes its settings |

`python -m tests.reader PAGE...` follows pages in an empty folder and prints their output, for pasting into them.
"""

import io
import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from flight.cli import main

FENCED = re.compile(r"((?:^.+\n)*)\n^```(\w+)\n((?s:.*?))^```", re.M)
VARIES = re.compile(r"\b[0-9a-f]{8,}\b|-?\d+(?:[.,:]\d+)*(?:e[-+]\d+)?")  # hashes, numbers and times
LAYOUT = re.compile(r"\s|--+|\*\*|\\textbf|\\mathbf|[{}]")  # padding, and the bold type of the best cell


@dataclass
class Block:
    lead: str  # the paragraph before it
    language: str
    text: str

    @property
    def file(self) -> Path | None:
        found = re.search(r"\b[Ss]ave\s[^.]*?\bas\s`([^`]+)`", self.lead)
        return found and Path(found[1])

    @property
    def runs_here(self) -> bool:
        return "<!-- needs " not in self.lead

    @property
    def commands(self) -> list[str]:
        return [
            line for line in self.text.replace("\\\n", " ").splitlines() if shlex.split(line, comments=True)
        ]


def blocks_of(page: Path) -> list[Block]:
    text = page.read_text()
    found = [Block(*parts) for parts in FENCED.findall(text)]
    assert 2 * len(found) == text.count("```"), (
        f"{page.name}: give each block a language and a blank line above"
    )
    return found


def check_settings(command: str) -> None:
    """If the command trains, see that its settings are valid."""
    if found := re.search(r"\bflight (train .*)", command):
        words = shlex.split(re.sub(r"\$\w+", "0", found[1]), comments=True)
        cell = ["--cell", "0"] if "-m" in words and "--cell" not in words else []
        assert main([*words, "--show", *cell]) == 0, command


def run(command: str) -> None:
    program, *words = shlex.split(command, comments=True)
    if program == "flight" and ">" in words:
        with open(words[-1], "w") as file, redirect_stdout(file):
            assert main(words[:-2]) == 0, command
    elif program == "flight":
        assert main(words) == 0, command
    elif program == "python":
        (script,) = words
        runpy.run_path(script, run_name="__main__")
    else:
        print(subprocess.run(["bash", "-c", command], check=True, text=True, stdout=subprocess.PIPE).stdout)


def do(block: Block, session: dict) -> None:
    if block.file:
        block.file.parent.mkdir(parents=True, exist_ok=True)
        block.file.write_text(block.text)
    if block.language == "python":
        code = compile(block.text, "<page>", "exec")
        if block.runs_here and not block.file:
            exec(code, session)
    elif block.language == "sh":
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        for command in block.commands:
            (run if block.runs_here and not block.file else check_settings)(command)


def missing(shown: str, printed: str) -> list[str]:
    """The lines shown that were not printed in that order. Numbers may differ, as they do between processors."""

    def form(line: str) -> str:
        return VARIES.sub("0", LAYOUT.sub(" ", line)).replace(" ", "")

    left, absent = [form(line) for line in printed.splitlines()], []
    for line in shown.splitlines():
        pattern = ".*".join(map(re.escape, form(line).split("...")))
        places = [place for place, each in enumerate(left) if re.fullmatch(pattern, each)]
        if pattern in ("", ".*"):
            continue
        if places:
            left = left[places[0] + 1 :]
        else:
            absent.append(line)
    return absent


def follow(page: Path, session: dict) -> Iterator[tuple[Block, str]]:
    """Do what each block says. Yield it with what has been printed since the last one that ran began."""
    printed = io.StringIO()
    for block in blocks_of(page):
        if block.language != "text":
            printed = io.StringIO()
            try:
                with redirect_stdout(printed), redirect_stderr(printed):
                    do(block, session)
            except BaseException:
                print(f"In {page.name}:\n{block.text}\nIt printed:\n{printed.getvalue()}")
                raise
        yield block, printed.getvalue().replace(f"{Path.cwd()}/", "")


if __name__ == "__main__":
    pages = [Path(word).resolve() for word in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.path.insert(0, folder)
        for page in pages:
            for block, printed in follow(page, {}):
                if block.language != "text" and printed:
                    print(f"{block.text}\n{printed}\n{'-' * 80}", flush=True)
