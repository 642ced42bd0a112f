"""``compare`` and ``plot``: what can be seen in several runs."""

import argparse
import json
from typing import Any

from parl_algos import run as runs
from parl_algos._tools.compare import format_table
from parl_algos.cli._train import Commands


def add_commands(commands: Commands) -> None:
    """Add the two commands."""
    parser = _with_runs(commands, "compare", "Print the last evaluations of groups of runs.")
    parser.set_defaults(command=_compare)
    parser.add_argument("--json", dest="as_json", action="store_true", help="Print a JSON list.")
    parser.add_argument("--out", metavar="FILE", help="Also write the table as .csv.")
    text = "Go by this column of evaluations.csv. [what the runs name, or mean_return]"
    parser.add_argument("--maximize", metavar="KEY", help=text)
    parser.add_argument("--minimize", metavar="KEY", help="The same, where less is better.")

    parser = _with_runs(commands, "plot", "Draw learning curves, with a band across seeds.")
    parser.set_defaults(command=_plot)
    add = parser.add_argument
    add("--out", metavar="FILE", default="curves.png", help="[curves.png]")
    text = "A column, such as mean_return of the evaluations, or a tag; repeatable. [returns]"
    add("--y", metavar="NAME", action="append", help=text)
    add("--x", choices=("step", "seconds"), default="step", help="[step]")


def _with_runs(commands: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    add = parser.add_argument
    add("run_dirs", metavar="RUN", nargs="+", help="Runs' folders, or folders of runs.")
    add("--label", dest="labels", metavar="TEXT", action="append", help="One for each RUN.")
    return parser


def _compare(as_json: bool, **options: Any) -> None:
    groups = runs.compare(**options)
    print(json.dumps(groups) if as_json else format_table(groups))


def _plot(**options: Any) -> None:
    print(runs.plot(**options))
