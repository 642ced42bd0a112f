"""``eval``, ``export`` and ``plot``: what can be done with a run."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from typing import Any

from parl_algos import run as runs
from parl_algos._recipes.values import count
from parl_algos._runs.config import Config, env_of
from parl_algos._runs.folder import RunFolder
from parl_algos.cli._train import MODEL_HELP, Commands, add_env_kwargs


def add_commands(commands: Commands) -> None:
    """Add the three commands."""
    parser = _with_policy(commands, "eval", "Score a run's policy, and film or record it.", _eval)
    add = parser.add_argument
    add("--episodes", metavar="N", default=10, help="Episodes to play. [10]")
    add("--seed", metavar="S", default=0, help="Seeds the episodes. [0]")
    add("--num-envs", metavar="N", default=16, help="The most copies to play side by side. [16]")
    add("--env", help="Play this environment; needed if the run's was your own code.")
    add_env_kwargs(parser)
    switch = argparse.BooleanOptionalAction
    add("--deterministic", action=switch, help="Take the best action. [on; atari: off]")
    add("--video", metavar="FILE", help="Write the first episode as .gif or .mp4.")
    add("--record", metavar="FILE", help="Write the episodes as an .npz data set.")
    add("--device", default="auto", help="auto, cpu, gpu or gpu:N. [auto]")
    add("--json", dest="as_json", action="store_true", help="Print one JSON object.")

    add = _with_policy(
        commands, "export", "Write a run's policy for deployment.", _export
    ).add_argument
    add("out", metavar="OUT", help="The prefix of Paddle's files, or the .onnx file.")
    add("--format", choices=("paddle", "onnx"), help="By default onnx if OUT ends in .onnx.")
    add("--env", help=argparse.SUPPRESS)  # Taken as by eval, but the checkpoint holds the spaces.

    parser = commands.add_parser("plot", help="Draw learning curves, with a band across seeds.")
    parser.set_defaults(command=_plot)
    parser.add_argument("run_dirs", metavar="RUN", nargs="+", help="The runs' folders.")
    parser.add_argument("--out", metavar="FILE", default="curves.png", help="[curves.png]")


def _with_policy(
    commands: Commands, name: str, summary: str, command: Callable[..., None]
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(command=command)
    parser.add_argument("run_dir", metavar="RUN", help="The run's folder.")
    parser.add_argument(
        "--checkpoint", choices=("latest", "best"), default="latest", help="[latest]"
    )
    parser.add_argument("--model", metavar="MODULE:NAME", help=MODEL_HELP)
    parser.add_argument("--algo", metavar="MODULE:RECIPE", help="The run's own algorithm, again.")
    return parser


def _eval(
    run_dir: str,
    checkpoint: str,
    model: str | None,
    algo: str | None,
    env: str | None,
    device: str,
    as_json: bool,
    **options: Any,
) -> None:
    for name, low in (("episodes", 1), ("seed", 0), ("num_envs", 1)):
        options[name] = count(low)(name, options[name])
    with contextlib.redirect_stdout(sys.stderr):  # An environment that prints must not spoil JSON.
        agent = runs.load(run_dir, model, checkpoint, device=device, algo=algo)
        config = Config.read(RunFolder(run_dir).config, algo)
        env, options["env_kwargs"] = env_of(config, env, options["env_kwargs"] or {})
        scores = runs.evaluate(agent, env, **options)
    mean, std, played = scores["mean_return"], scores["std_return"], len(scores["returns"])
    print(
        json.dumps(scores) if as_json else f"return {mean:.2f} +/- {std:.2f} over {played} episodes"
    )


def _export(
    run_dir: str,
    checkpoint: str,
    model: str | None,
    algo: str | None,
    env: str | None,
    out: str,
    format: str | None,
) -> None:
    agent = runs.load(run_dir, model, checkpoint, device="cpu", algo=algo)
    for path in runs.export(agent, out, format):
        print(path)


def _plot(run_dirs: list[str], out: str) -> None:
    print(runs.plot(run_dirs, out))
