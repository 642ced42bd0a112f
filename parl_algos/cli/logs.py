"""``dataset``: turn a log into a data set, and say what was understood."""

from pathlib import Path
from typing import Any

import numpy as np

from parl_algos._base.files import check_output
from parl_algos.cli.train import Commands
from parl_algos.data import Experience, read_table, save_dataset
from parl_algos.data.logs import action_space_of, episode_returns, episode_starts
from parl_algos.errors import InputError


def add_dataset_command(commands: Commands) -> None:
    """Add the command."""
    summary = "Turn a CSV log into a data set."
    parser = commands.add_parser("dataset", help=summary, description=summary)
    parser.set_defaults(command=_dataset)
    add = parser.add_argument
    add("log", metavar="LOG.csv", help="A row for each step.")
    add("out", metavar="OUT.npz", help="The data set to write.")
    add("--obs", metavar="COLUMN,...", required=True, help="What the controller saw.")
    add("--action", metavar="COLUMN,...", required=True, help="What it then did.")
    add("--reward", metavar="COLUMN", help="That action's reward. Cloning needs none.")
    add("--episode", metavar="COLUMN", help="Names each row's episode. [all rows are one]")
    text = "1 or true where an episode ends for good; with no COLUMN, all do. [time limits]"
    add("--terminated", metavar="COLUMN", nargs="?", const=True, help=text)
    add("--action-mask", metavar="COLUMN,...", help="For each option: 1 where it is legal.")
    add("--time", metavar="COLUMN,...", help="Each row's time, or none. [any column of times]")
    text = "Begin a new episode after a longer step. [a gap among even steps is refused]"
    add("--max-gap", metavar="SECONDS", type=float, help=text)
    add("--decimal", metavar="MARK", help="The decimal mark: . or , [as the numbers show]")


def _dataset(
    log: str,
    out: str,
    obs: str,
    action: str,
    reward: str | None,
    episode: str | None,
    terminated: str | bool | None,
    **options: Any,
) -> None:
    path = check_output("OUT", out)
    if path.suffix.lower() == ".csv" or path.resolve() == Path(log).expanduser().resolve():
        raise InputError(f"OUT is the data set to write, such as log.npz, and not a log; got {out}")
    rows = read_table(log, obs, action, reward, episode, terminated, **options)
    save_dataset(path, rows)
    print(_describe_episodes(rows))
    print(_describe_columns(rows, obs.split(","), action.split(","), reward))
    try:
        print(f"Without an environment, the actions are {action_space_of(rows.action)}.")
    except InputError as doubt:
        print(f"To train without an environment: {doubt}.")
    if reward is None:
        print("There are no rewards, so the log can only be cloned.")
    else:
        returns = episode_returns(rows)
        print(f"The logged return is {returns.mean():.6g} +/- {returns.std():.4g}.")
    print(f"Wrote {path}")


def _describe_episodes(rows: Experience) -> str:
    count = len(rows.reward)
    lengths = np.diff(episode_starts(rows), append=count)
    terminated = np.count_nonzero(rows.discount == 0)
    return (
        f"{count:,} rows in {len(lengths):,} episodes, of {lengths.min():,} to {lengths.max():,} "
        f"rows: {terminated:,} terminated, and {len(lengths) - terminated:,} met a time limit."
    )


def _describe_columns(
    rows: Experience, obs: list[str], action: list[str], reward: str | None
) -> str:
    roles = {
        "obs": (obs, rows.obs),
        "action": (action, rows.action),
        "reward": ([reward] if reward else [], rows.reward),
    }
    width = max(len(name) for name in ["column", *obs, *action, reward or ""])
    lines = [f"{'':8}{'column':{width}}{'lowest':>15}{'highest':>15}"]
    for role, (names, values) in roles.items():
        for name, column in zip(names, values.reshape(len(values), -1).T, strict=False):
            lines.append(f"{role:8}{name.strip():{width}}{column.min():15.7g}{column.max():15.7g}")
    return "\n".join(lines)
