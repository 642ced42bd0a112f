"""``run``, ``check`` and ``info``: the commands that need no run."""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parl_algos import run as runs
from parl_algos._base.tuning import cpu_name, default_threads, tune_process
from parl_algos._recipes.values import count
from parl_algos._runs.config import versions
from parl_algos.cli._train import DEVICE_HELP, ENV_HELP, add_env_kwargs, add_wrappers
from parl_algos.errors import InputError, MissingPackageError


def add_commands(commands: Any) -> None:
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
    from parl_algos._envs.wrappers import wrap
    from parl_algos.env import check_env

    wrapped = wrap(env, wrappers) if wrappers else env
    steps = check_env(wrapped, count()("episodes", episodes), count(0)("seed", seed), env_kwargs)
    print(f"{env} kept to its spaces for {steps} random steps")


def _info(check: bool, device: str) -> None:
    from parl_algos._paddle.device import accelerators, resolve_device
    from parl_algos.core import kernel_status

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
