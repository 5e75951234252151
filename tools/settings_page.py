"""The settings reference, from the values and comments in conf/."""

import pydoc
from collections.abc import Iterator, Mapping
from pathlib import Path

from flight.config.catalogue import GROUPS, LISTS, PRESETS
from tools.blocks import page, paragraph, table
from tools.conf_files import ConfigFile, Setting, read
from tools.public import MODULES, summary

INTRODUCTION = """\
# Settings

This page lists every setting of `flight train` and `flight inspect`, with its default and its meaning. You give a
setting as `KEY=VALUE`. A *group*, such as `aggregator`, takes one *choice*, and the choice brings settings of its own:

```sh
flight train model=supervised rounds=5 aggregator=feddyn aggregator.alpha=0.1
```

A [recipe](#recipes) or a preset may replace a default below. Add `--show` to a command to see the values that it
would use. `null` leaves a setting unset, and its row says what then happens.
[Commands and settings](../configuration.md) explains presets and sweeps, and [evaluation](../evaluation.md) has the
settings of `flight evaluate`."""
LISTED = {
    "rules": "client rules, which change how every client trains",
    "callbacks": "callbacks, which act on the server",
}
RECIPES = """A recipe is a set of defaults for local training. You do not choose it: a model or a method brings it.
Where a model brings two, the second wins. Presets and the command line win over both."""


def settings_page(conf: Path) -> str:
    root = read(conf / "config.yaml", conf)
    files = {
        group: {path.stem: read(path, conf) for path in sorted(conf.glob(f"{group}/*.yaml"))}
        for group in (*GROUPS, *LISTS, *PRESETS, "recipe")
    }
    chosen = {group: root.choices[group] for group in GROUPS}
    chosen |= {group: Setting("[]", f"a list of {LISTED[group]}") for group in LISTS}
    chosen |= {group: root.choices[group] for group in PRESETS}
    rows = [(f"[`{group}`](#{group})", f"`{each.value}`", each.meaning) for group, each in chosen.items()]
    blocks = [INTRODUCTION, table(("Group", "Default", "What it chooses"), rows), "## General settings"]
    blocks += _tables(root.settings, "", "conf/config.yaml", headed=True)
    for group, choice in chosen.items():
        blocks += [f"## `{group}`", _opening(group, choice)]
        for name, file in files[group].items():
            blocks += _preset(group, name, file) if group in PRESETS else _choice(group, name, file)
    blocks += ["## Recipes", paragraph(RECIPES)]
    for name, file in files["recipe"].items():
        blocks += [f"### Recipe `{name}`", _description("recipe", name, file), _words(file)]
    return page("conf/", blocks)


def _opening(group: str, choice: Setting) -> str:
    if group in LISTS:
        return paragraph(f"`{group}=[a,b]` adds any number of these {LISTED[group]}. They act in that order.")
    if group in PRESETS:
        return paragraph(f"`{group}=` chooses {choice.meaning}. Each is shown with the values that it sets.")
    return paragraph(f"`{group}=` chooses {choice.meaning}. The default is `{choice.value}`.")


def _choice(group: str, name: str, file: ConfigFile) -> Iterator[str]:
    yield f"### `{group}=[{name}]`" if group in LISTS else f"### `{group}={name}`"
    yield _description(group, name, file)
    settings = {key: each for key, each in file.settings.items() if key not in ("name", "_target_")}
    prefix = f"{group}.{name}." if group in LISTS else f"{group}."
    yield from _tables(settings, prefix, f"conf/{group}/{name}.yaml")


def _preset(group: str, name: str, file: ConfigFile) -> list[str]:
    return [f"### `{group}={name}`", _description(group, name, file), _words(file)]


def _description(group: str, name: str, file: ConfigFile) -> str:
    """The file's opening comment, or else its class's summary. Then its class and its recipes."""
    target = file.settings["_target_"].value if "_target_" in file.settings else ""
    sentences = [file.description or (target and summary(pydoc.locate(target)))]
    if not sentences[0]:
        raise ValueError(f"conf/{group}/{name}.yaml has no description. Begin it with a comment.")
    if (module := target.rpartition(".")[0]) in MODULES:
        sentences.append(f'Its class is [`{target}`]({module.removeprefix("flight.")}.md "{target}").')
    if recipes := [*file.recipes, *([file.choices["recipe"].value] if "recipe" in file.choices else [])]:
        links = " and ".join(f"[`{recipe}`](#recipe-{recipe})" for recipe in recipes)
        sentences.append(f"It brings the recipe{'s' * (len(recipes) > 1)} {links}.")
    return paragraph(" ".join(sentences))


def _words(file: ConfigFile) -> str:
    given = {**file.choices, **file.settings}
    words = " ".join(f"{key}={each.value}" for key, each in given.items() if key != "recipe")
    return f"```text\n{paragraph(words)}\n```"


def _tables(settings: Mapping[str, Setting], prefix: str, source: str, headed: bool = False) -> Iterator[str]:
    """A comment above a setting begins a new table. If `headed`, its words up to a colon are a heading."""
    sections: list[tuple[str, list[tuple[str, str, str]]]] = []
    for key, setting in settings.items():
        if not setting.meaning:
            raise ValueError(f"{source} does not say what {key} means. Put a comment on its line.")
        if setting.note or not sections:
            sections.append((setting.note, []))
        sections[-1][1].append((f"`{prefix}{key}`", f"`{setting.value}`", setting.meaning))
    for note, rows in sections:
        if headed and note:
            heading, _, note = note.partition(": ")
            yield f"### {heading}"
        yield paragraph(note[:1].upper() + note[1:])
        yield table(("Setting", "Default", "Meaning"), rows)
