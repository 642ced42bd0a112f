"""Sphinx settings, and the parts of the manual that are derived from the code."""

import json
import re
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert

import parl_algos
from parl_algos.cli.parser import build_parser
from parl_algos.cli.train import describe_default
from parl_algos.run.experiments.study import declared_space
from parl_algos.run.recipes.base import offered_settings
from parl_algos.run.recipes.registry import recipes

project = "parl-algos"
author = "the parl-algos contributors"
copyright = author
release = parl_algos.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = project
html_math_renderer = "mathml"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "show-inheritance": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True


def _settings(names: list[str]) -> str:
    """Return a table of these algorithms' settings."""
    known = recipes()
    chosen = {name: known[name] for name in names}
    fields = {name: {f.name: f for f in offered_settings(r)} for name, r in chosen.items()}
    rows = ["| flag | meaning | default |", "|---|---|---|"]
    for name, field in {k: v for each in fields.values() for k, v in each.items()}.items():
        having = [algo for algo in names if name in fields[algo]]
        defaults = {describe_default(chosen[algo], fields[algo][name]) for algo in having}
        only = "" if having == names else f" Only {', '.join(having)}."
        flag = name.replace("_", "-")
        rows.append(
            f"| `--{flag}` | {field.metadata['help']}{only} | {' / '.join(sorted(defaults))} |"
        )
    return "\n".join(rows)


def _flags(words: list[str]) -> str:
    """Return a table of a command's arguments, less the recipe's settings."""
    parser: Any = build_parser()
    for word in words:
        parser = parser._subparsers._group_actions[0].choices[word]
    rows = ["| argument | meaning |", "|---|---|"]
    for action in (a for group in parser._action_groups[:2] for a in group._group_actions):
        if action.dest != "help" and action.help != "==SUPPRESS==":
            value = action.metavar or ",".join(action.choices or ())
            rows.append(
                f"| `{' '.join([*action.option_strings[:1], value]).strip()}` | {action.help} |"
            )
    return "\n".join(rows)


def _spaces() -> str:
    """Return a table of what ``tune`` tries by default."""
    users: dict[tuple[str, str], list[str]] = {}
    for algo in recipes():
        for name, values in declared_space(algo).items():
            users.setdefault((name, json.dumps(values)), []).append(algo)
    rows = ["| setting | values | for |", "|---|---|---|"]
    rows += [f"| `{n}` | `{values}` | {', '.join(algos)} |" for (n, values), algos in users.items()]
    return "\n".join(rows)


def _enrich(app: Any, name: str, source: list[str]) -> None:
    """Add tables and links. The Markdown is whole without them, for those who read it as it is."""
    additions = {
        r"^`parl-algos train (\w+) --help` lists the settings.*$": lambda m: _settings([m[1]]),
        r"^`parl-algos ([\w ]+) --help` lists the flags\.$": lambda m: _flags(m[1].split()),
        r"^`parl-algos tune ALGO --help` shows what is tried.*$": lambda m: _spaces(),
    }
    for pattern, table in additions.items():
        source[0] = re.sub(pattern, table, source[0], flags=re.MULTILINE)
    if not name.startswith("reference/"):
        source[0] = re.sub(r"(?<![\[}])`(parl_algos\.[\w.]+)`", r"{py:obj}`\1`", source[0])


def _mathml(writer: Any, node: nodes.Element) -> None:
    """Typeset equations at build time, so that the site needs no script from elsewhere."""
    is_block = isinstance(node, nodes.math_block)
    markup = convert(node.astext(), display="block" if is_block else "inline")
    writer.body.append(
        f'<div style="overflow-x: auto; padding: .4em 0">{markup}</div>' if is_block else markup
    )
    raise nodes.SkipNode


def setup(app: Any) -> None:
    """Register the hooks above."""
    app.connect("source-read", _enrich)
    app.add_html_math_renderer("mathml", (_mathml, None), (_mathml, None))
