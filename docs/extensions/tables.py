"""Put tables in the place of some sentences. The Markdown is whole for those who read that."""

import argparse
import dataclasses
import functools
import json
import re
from collections.abc import Iterable
from pathlib import Path

from sphinx.application import Sphinx

from parl_algos.cli.parser import build_parser
from parl_algos.cli.train import describe_default
from parl_algos.run.experiments.study import declared_space
from parl_algos.run.recipes.base import Recipe, offered_settings
from parl_algos.run.recipes.registry import recipes

RESULTS = Path(__file__).parents[1] / "results.md"
METHOD = "[Results](../results.md) has the method and the curves."

whole_parser = functools.cache(build_parser)


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Return a table in Markdown."""
    header = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def settings_table(recipe: type[Recipe], fields: Iterable[dataclasses.Field]) -> str:
    """Return a table of some of a recipe's settings."""
    rows = [(f"`{f.name}`", f.metadata["help"], describe_default(recipe, f)) for f in fields]
    return table(["setting", "meaning", "default"], rows)


def own_settings(algo: str) -> str:
    """Return the settings that not every algorithm has, or for which this has another default."""
    recipe = recipes()[algo]
    general = {field.name: describe_default(Recipe, field) for field in offered_settings(Recipe)}
    fields = offered_settings(recipe)
    own = [field for field in fields if general.get(field.name) != describe_default(recipe, field)]
    own.sort(key=lambda field: field.name in general)
    return (
        "Besides [those of every algorithm](../command-line.md#settings-of-every-algorithm). Some "
        "defaults depend on the [kind of task](../details.md#kinds-of-task).\n\n"
        + settings_table(recipe, own)
    )


def scores(algo: str) -> str:
    """Return an algorithm's rows of the results page."""
    lines = RESULTS.read_text(encoding="utf-8").splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")]
    header = ["runs", "median", "each seed", "steps", "published"]
    own = [row[:-1] for row in rows if row[-1].startswith(f"`{algo} ")]
    if not own:
        return "It has no finished run yet."
    return f"{table(header, own)}\n\n{METHOD}"


def flags(words: list[str]) -> str:
    """Return a table of a command's arguments, less the recipe's settings."""
    parser = whole_parser()
    for word in words:
        parser = parser._subparsers._group_actions[0].choices[word]
    rows = []
    for action in (a for group in parser._action_groups[:2] for a in group._group_actions):
        if action.dest != "help" and action.help != argparse.SUPPRESS:
            value = action.metavar or ",".join(action.choices or ())
            spelled = " ".join([*action.option_strings[:1], value]).strip()
            rows.append((f"`{spelled}`", action.help))
    return table(["argument", "meaning"], rows)


def search_spaces() -> str:
    """Return a table of what ``tune`` tries by default."""
    users: dict[tuple[str, str], list[str]] = {}
    for algo in recipes():
        for name, values in declared_space(algo).items():
            users.setdefault((name, json.dumps(values)), []).append(algo)
    rows = [
        (f"`{name}`", f"`{values}`", ", ".join(algos)) for (name, values), algos in users.items()
    ]
    return table(["setting", "values", "for"], rows)


def enrich(app: Sphinx, name: str, source: list[str]) -> None:
    """Add the tables to a page, and link each of the package's names to the reference."""
    additions = {
        r"`parl-algos train ALGO --help` lists them.*": lambda m: settings_table(
            Recipe, offered_settings(Recipe)
        ),
        r"`parl-algos train (\w+) --help` lists the settings\.": lambda m: own_settings(m[1]),
        r"\[Results\]\S+ has the scores of `(\w+)`\.": lambda m: scores(m[1]),
        r"`parl-algos ([\w ]+) --help` lists the flags\.": lambda m: flags(m[1].split()),
        r"`parl-algos tune ALGO --help` shows what is tried.*": lambda m: search_spaces(),
    }
    for sentence, make_table in additions.items():
        source[0] = re.sub(f"^{sentence}$", make_table, source[0], flags=re.MULTILINE)
    if not name.startswith("reference/"):
        source[0] = re.sub(r"(?<![\[}])`(parl_algos\.[\w.]+)`", r"{py:obj}`\1`", source[0])


def setup(app: Sphinx) -> dict[str, bool]:
    """Register the hook."""
    app.connect("source-read", enrich)
    return {"parallel_read_safe": True}
