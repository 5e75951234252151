"""The API reference: a page for each public module, which lists its names with a summary of each.

Read as plain Markdown, a page links each name to its source. In the site, `mkdocs_hooks` links it to its whole
docstring instead, and puts those docstrings in place of the lists of methods.
"""

import inspect
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from tools.blocks import page, paragraph, table
from tools.public import MADE_BY_FLIGHT, MODULES, exports, own_members, summary

INTRODUCTION = """\
# Reference

[Settings](settings.md) lists everything that you can set on the command line. The other pages list everything that
you can import in Python, with a line on what each name is for. [What is public](../stability.md) says what flight
promises about these names.

Each name's docstring explains its arguments. To read it, ask Python:

```python
from flight.aggregators import FedDyn

help(FedDyn)
```

`make docs` builds this manual as a site in `site/`, where these pages also show every signature and docstring.
Open `site/index.html`, or run `mkdocs serve` if you want to search it too."""


def api_pages(root: Path) -> dict[str, str]:
    """The text of each page, by its file's name."""
    rows = [(f"[`{module}`]({_file(module)})", summary(import_module(module))) for module in sorted(MODULES)]
    pages = {"index.md": [INTRODUCTION, table(("Module", "What it holds"), rows)]}
    pages |= {_file(module): list(_module(module, root)) for module in MODULES}
    return {name: page("the docstrings", blocks) for name, blocks in pages.items()}


def _file(module: str) -> str:
    return f"{module.removeprefix('flight.')}.md"


def _module(module: str, root: Path) -> Iterator[str]:
    names = dict(sorted(exports(module).items(), key=lambda item: (item[0][0].islower(), item[0].lower())))
    yield f"# `{module}`"
    yield paragraph(summary(import_module(module)))
    yield f"Import these names as in `from {module} import {next(iter(names))}`."
    rows = [(_link(module, name, value, root), summary(value)) for name, value in names.items()]
    yield table(("Name", "Summary"), rows)
    yield (
        "<!-- In the site, the rest of this page is:\n"
        + "\n".join(_directive(module, name, value) for name, value in names.items())
        + "\n-->"
    )
    for name, value in names.items():
        if listed := own_members(value):
            yield f"## `{name}`"
            rows = [(f"`{_call(value, key, each)}`", summary(each)) for key, each in listed.items()]
            yield table(("Method or property", "Summary"), rows)


def _link(module: str, name: str, value: Any, root: Path) -> str:
    source = Path(inspect.getfile(inspect.unwrap(value))).resolve().relative_to(root)
    return f'[`{name}`](../../{source.as_posix()} "{module}.{name}")'


def _directive(module: str, name: str, value: Any) -> str:
    options = []
    if listed := list(own_members(value)):
        options.append(f"members: [{', '.join(listed)}]")
    if inherited := [key for key in listed if key not in vars(value)]:
        options.append(f"inherited_members: [{', '.join(inherited)}]")
    if name in MADE_BY_FLIGHT:
        options.append("merge_init_into_class: false")
    return f"::: {module}.{name}" + (f"\n    options: {{{', '.join(options)}}}" if options else "")


def _call(cls: type, name: str, function: Any) -> str:
    if not callable(getattr(cls, name)):
        return name
    arguments = [key for key in inspect.signature(function).parameters if key not in ("self", "cls")]
    return f"{name}({', '.join(arguments)})"
