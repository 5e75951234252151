"""Turns pages that are written to be read in the repository into pages of a site."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
_NAME = re.compile(r'\]\([^\s)]+\s"(flight\.[\w.]+)"\)')
_DOCSTRINGS = re.compile(r"<!-- In the site, the rest of this page is:\n(.*?)-->.*", re.S)
_LINK = re.compile(r"(?<=\]\()[^\s():#]+(?=[)#])")
_ROW = re.compile(r"^\|.*", re.M)
_CODE = re.compile(r"`[^`]+`")
_LANGUAGES = {".py": "python", ".sh": "sh", ".toml": "toml", ".txt": "text", ".yaml": "yaml"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add each file outside docs/ to which a page links, and those to which it links in turn."""
    waiting = [path for file in files.documentation_pages() for path in _linked(file)]
    while waiting:
        path = waiting.pop()
        if files.get_file_from_path(_place(path)) is None:
            content = _content(path)
            file = File.generated(config, _place(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV)
            files.append(file)
            waiting += _linked(file) if file.is_documentation_page() else []
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def moved(link: re.Match[str]) -> str:
        path = (_home(page.file) / link[0]).resolve()
        inside = path.exists() and path.is_relative_to(ROOT)
        return posixpath.relpath(_place(path), posixpath.dirname(page.file.src_uri)) if inside else link[0]

    return _LINK.sub(moved, _ROW.sub(_with_bare_bars, _with_docstrings(markdown)))


def _with_bare_bars(row: re.Match[str]) -> str:
    """In a table's code, GitHub needs a backslash before a bar, and MkDocs would print it."""
    return _CODE.sub(lambda code: code[0].replace(r"\|", "|"), row[0])


def _with_docstrings(markdown: str) -> str:
    markdown = _DOCSTRINGS.sub(lambda found: found[1].replace(":::", "\n:::"), markdown)
    return _NAME.sub(r"][\1]", markdown)


def _linked(file: File) -> list[Path]:
    """A link that leads nowhere is left for MkDocs to report."""
    paths = [(_home(file) / link).resolve() for link in _LINK.findall(_with_docstrings(file.content_string))]
    return [path for path in paths if path.exists() and path.is_relative_to(ROOT)]


def _home(file: File) -> Path:
    """The folder of the repository from which a page's links start."""
    folder = Path(file.src_uri).parent
    return ROOT.joinpath(*folder.parts[1:]) if folder.parts[:1] == ("repository",) else ROOT / "docs" / folder


def _place(path: Path) -> str:
    """Where a file or folder of the repository lies in the site."""
    if path.is_relative_to(ROOT / "docs") and path.is_file():
        return path.relative_to(ROOT / "docs").as_posix()
    place = ("repository" / path.relative_to(ROOT)).as_posix()
    return f"{place}/_listing.md" if path.is_dir() else f"{place}.md" if path.suffix in _LANGUAGES else place


def _content(path: Path) -> str | bytes:
    title = f"---\nsearch: {{exclude: true}}\n---\n# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        return title + "".join(f"- [`{child.name}`]({child.name})\n" for child in sorted(path.glob("[!._]*")))
    if path.suffix in _LANGUAGES:
        return f"{title}````{_LANGUAGES[path.suffix]}\n{path.read_text(encoding='utf-8')}````\n"
    return path.read_bytes()
