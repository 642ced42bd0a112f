"""``eval``, ``estimate`` and ``export``: what can be done with a policy."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parl_algos import run as runs
from parl_algos.cli.train import DEVICE_HELP, MODEL_HELP, Commands, add_env_kwargs, add_wrappers
from parl_algos.errors import InputError
from parl_algos.run.recipes.values import SHARE, count, optional
from parl_algos.run.store.code_names import NO_ENV, is_code, may_be_same
from parl_algos.run.store.config import Config, check_wrappers_named, stored_arguments
from parl_algos.run.store.tables import describe_scores


def add_policy_commands(commands: Commands) -> None:
    """Add the three commands."""
    parser = _with_policy(commands, "eval", "Score a run's policy, and film or record it.", _eval)
    add = parser.add_argument
    add("--episodes", metavar="N", default=10, help="Episodes to play. [10]")
    add("--seed", metavar="S", default=0, help="Seeds the episodes. [0]")
    add("--num-envs", metavar="N", default=16, help="The most copies to play side by side. [16]")
    add(
        "--env", metavar="ENV", help="Play this environment; needed if the run's was your own code."
    )
    add_env_kwargs(parser)
    add_wrappers(parser)
    switch = argparse.BooleanOptionalAction
    add("--deterministic", action=switch, help="Take the best action. [on; atari: off]")
    text = "In a game: random, a run, a policy file, or a module:function. [random]"
    add("--opponent", metavar="WHO", help=text)
    add("--video", metavar="FILE", help="Write the first episode as .gif or .mp4.")
    add("--record", metavar="FILE", help="Write the episodes as an .npz data set.")
    add("--device", default="auto", help=DEVICE_HELP)
    add("--json", dest="as_json", action="store_true", help="Print one JSON object.")

    summary = "Estimate a policy's value from logs alone."
    add = _with_policy(commands, "estimate", summary, _estimate).add_argument
    add("dataset", metavar="FILE", help="A data set with rewards.")
    add("--gamma", metavar="G", help="The discount. [the run's]")
    add("--steps", metavar="N", help="Updates of each critic. [100 / (1 - gamma), or more]")
    add("--seed", metavar="S", default=0, help="Seeds the critics. [0]")
    add("--json", dest="as_json", action="store_true", help="Print one JSON object.")

    add = _with_policy(
        commands, "export", "Write a run's policy for deployment.", _export
    ).add_argument
    add("out", metavar="OUT", help="A .safetensors or .onnx file, or the prefix of Paddle's.")
    add("--format", choices=("paddle", "onnx", "safetensors"), help="By default, as OUT ends.")


def _with_policy(
    commands: Commands, name: str, summary: str, command: Callable[..., None]
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(command=command)
    parser.add_argument("run_dir", metavar="RUN", help="The run's folder, or a policy file.")
    parser.add_argument(
        "--checkpoint", choices=("latest", "best"), default="latest", help="[latest]"
    )
    parser.add_argument("--model", metavar="MODULE:NAME", help=MODEL_HELP)
    parser.add_argument("--encoder", metavar="MODULE:NAME", help="The run's own encoder, again.")
    parser.add_argument("--algo", metavar="MODULE:RECIPE", help="The run's own algorithm, again.")
    return parser


def _eval(
    run_dir: str,
    checkpoint: str,
    model: str | None,
    algo: str | None,
    encoder: str | None,
    env: str | None,
    device: str,
    as_json: bool,
    **options: Any,
) -> None:
    for name, low in (("episodes", 1), ("seed", 0), ("num_envs", 1)):
        options[name] = count(low)(name, options[name])
    with contextlib.redirect_stdout(sys.stderr):  # An environment that prints must not spoil JSON.
        agent = runs.load(run_dir, model, checkpoint, device=device, algo=algo, encoder=encoder)
        config = Config.parse(agent.run_config or {}, Path(run_dir), algo)
        env = env or _stored_env(config)
        if may_be_same(config.env, env):
            check_wrappers_named(config.wrappers, options["wrappers"], f"the run in {run_dir}")
        if env == config.env or is_code(config.env):
            options["env_kwargs"] = stored_arguments(agent.run_config or {}, options["env_kwargs"])
        options["opponent"] = _opponent(options["opponent"], model, algo, encoder, device)
        scores = runs.evaluate(agent, env, **options)
    line = f"{describe_scores(scores)} over {len(scores['returns'])} episodes"
    print(json.dumps(scores) if as_json else line)


def _opponent(
    name: str | None, model: str | None, algo: str | None, encoder: str | None, device: str
) -> object:
    """Return ``--opponent``. A run that had code of its own gets that which the flags name."""
    from parl_algos.run.players import RANDOM, names_a_function
    from parl_algos.run.store.policies import read_policy

    if name is None or name == RANDOM or names_a_function(name):
        return name
    config = read_policy(name).config
    return runs.load(
        name,
        model if config.get("model") else None,
        device=device,
        algo=algo if ":" in config["algo"] else None,
        encoder=encoder if config.get("encoder") else None,
    )


def _stored_env(config: Config) -> str:
    from parl_algos.run.task import PLANT

    if config.env in (NO_ENV, PLANT):
        raise InputError(
            "the run had no environment. Name one to play, with --env; or value it on "
            "logs, with `parl-algos estimate`"
        )
    if config.needs_env_named:
        name = "module:id" if is_code(config.env) else config.env
        raise InputError(
            "the run used an environment of its own, and nothing is imported because a file says "
            f"so. Name it again: --env {name}"
        )
    return config.env


def _estimate(
    run_dir: str,
    checkpoint: str,
    model: str | None,
    algo: str | None,
    encoder: str | None,
    dataset: str,
    gamma: str | None,
    steps: str | None,
    seed: str,
    as_json: bool,
) -> None:
    agent = runs.load(run_dir, model, checkpoint, algo=algo, encoder=encoder)
    result = runs.estimate(
        agent,
        dataset,
        optional(SHARE)("gamma", gamma),
        steps=optional(count())("steps", steps),
        seed=count(0)("seed", seed),
    )
    line = (
        f"value {result['value']:.6g}, where the logged actions have {result['logged_value']:.6g}; "
        f"the policy's action is unlike the logged ones in {result['unsupported']:.1%} of the rows"
    )
    print(json.dumps(result) if as_json else line)


def _export(
    run_dir: str,
    checkpoint: str,
    model: str | None,
    algo: str | None,
    encoder: str | None,
    out: str,
    format: str | None,
) -> None:
    agent = runs.load(run_dir, model, checkpoint, device="cpu", algo=algo, encoder=encoder)
    for path in runs.export(agent, out, format):
        print(path)
