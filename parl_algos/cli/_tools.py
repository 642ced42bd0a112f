"""``run``, ``check`` and ``info``: the commands that need no run."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parl_algos._base.tuning import cpu_name, default_threads, tune_process
from parl_algos._recipes.values import count
from parl_algos._runs.config import versions
from parl_algos.cli._train import ENV_HELP, add_env_kwargs, add_wrappers
from parl_algos.errors import InputError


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

    commands.add_parser("info", help="Show versions, device, threads and kernels.").set_defaults(
        command=_info
    )


def _run(script: str, args: list[str], legacy_gym: bool) -> Callable[[], Any]:
    if not Path(script).is_file():
        raise InputError(f"there is no script at {script}; check the path")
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


def _info() -> None:
    from parl_algos._paddle.device import resolve_device
    from parl_algos.core import kernel_status

    tuning = ", ".join(f"{name}={value}" for name, value in tune_process().items())
    machine = {"device": resolve_device("auto"), "cpu": cpu_name(), "threads": default_threads()}
    speed = {"kernels": kernel_status(), "tuning": tuning or "none"}
    for name, value in {**versions(), **machine, **speed}.items():
        print(f"{name:<18}{value}")
