"""``compare`` and ``plot``, and the commands that need no run: ``run``, ``check`` and ``info``."""

import argparse
import functools
import importlib.util
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parl_algos import run as runs
from parl_algos._base.machine import cpu_name, default_threads, tune_process
from parl_algos.cli.train import DEVICE_HELP, ENV_HELP, Commands, add_env_kwargs, add_wrappers
from parl_algos.errors import InputError, MissingPackageError
from parl_algos.run.experiments.compare import format_table
from parl_algos.run.recipes.values import count
from parl_algos.run.store.config import versions


def add_result_commands(commands: Commands) -> None:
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


def add_tool_commands(commands: Any) -> None:
    """Add the three commands."""
    parser = commands.add_parser("run", help="Run a program written for PARL, unedited.")
    parser.set_defaults(command=_run)
    parser.add_argument("--legacy-gym", action="store_true", help="Let `import gym` give gym.")
    parser.add_argument("script", metavar="SCRIPT", help="The program.")
    parser.add_argument("args", metavar="ARGS", nargs=argparse.REMAINDER, help="Its arguments.")

    parser = commands.add_parser("check", help="Check an environment against its declared spaces.")
    parser.set_defaults(command=_check)
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--episodes", metavar="N", default=5, help="Random episodes to play. [5]")
    parser.add_argument("--seed", metavar="S", default=0, help="Seeds them. [0]")
    add_env_kwargs(parser)
    add_wrappers(parser)

    parser = commands.add_parser("info", help="Show versions, device, threads and kernels.")
    parser.set_defaults(command=_info)
    text = "Train each kind of network briefly on the device, and compare with the CPU."
    parser.add_argument("--check", action="store_true", help=text)
    parser.add_argument("--device", default="auto", help=DEVICE_HELP)


def _run(script: str, args: list[str], legacy_gym: bool) -> Callable[[], Any]:
    if not Path(script).is_file():
        raise InputError(f"there is no script at {script}; check the path")
    if legacy_gym and importlib.util.find_spec("gym") is None:
        raise MissingPackageError("--legacy-gym needs gym. Run: pip install gym==0.25.2")
    from parl_algos.compat import run_script

    return functools.partial(run_script, script, args, legacy_gym=legacy_gym)


def _check(
    env: str,
    episodes: str,
    seed: str,
    env_kwargs: dict[str, Any] | None,
    wrappers: list[str] | None,
) -> None:
    from parl_algos.env import check_env
    from parl_algos.env.lookup import wrap

    wrapped = wrap(env, wrappers) if wrappers else env
    steps = check_env(wrapped, count()("episodes", episodes), count(0)("seed", seed), env_kwargs)
    print(f"{env} kept to its spaces for {steps} random steps")


def _info(check: bool, device: str) -> None:
    from parl_algos.core import kernel_status
    from parl_algos.ops.device import accelerators, resolve_device

    device = resolve_device(device)
    tuning = ", ".join(f"{name}={value}" for name, value in tune_process().items())
    devices = {"device": device, "accelerators": ", ".join(accelerators()) or "none"}
    machine = {"cpu": cpu_name(), "threads": default_threads()}
    speed = {"kernels": kernel_status(), "tuning": tuning or "none"}
    for name, value in {**versions(), **devices, **machine, **speed}.items():
        print(f"{name:<18}{value}")
    if check:
        _check_device(device)


def _check_device(device: str) -> None:
    checks: list[runs.DeviceCheck] = []
    for check in runs.check_device(device):
        if not checks:
            print(f"\n{'updates a second':<24}{device:>14}{check.reference:>14}{'difference':>14}")
        speeds = f"{check.speed:>14.1f}{check.reference_speed:>14.1f}"
        verdict = "agrees" if check.agrees else "DIFFERS"
        print(f"{check.network:<24}{speeds}{check.difference:>14.1e}  {verdict}", flush=True)
        checks.append(check)
    if not checks:
        print("\nThere is nothing to check: only plain Paddle on the CPU is in use.")
    elif not all(check.agrees for check in checks):
        remedy = "PARL_ALGOS_TUNE=0" if device == "cpu" else "--device cpu"
        print(f"error: {device} does not compute what it should; use {remedy}.", file=sys.stderr)
        raise SystemExit(1)
