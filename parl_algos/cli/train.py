"""``train`` and ``tune``: a flag for each setting of each recipe."""

import argparse
import dataclasses
import json
from argparse import ArgumentParser
from typing import Any, TypeAlias

import parl_algos
from parl_algos.run.recipes.base import Recipe, offered_settings
from parl_algos.run.recipes.needs import TASK_KINDS, default_settings
from parl_algos.run.recipes.registry import find_recipe, name_algorithm, recipes
from parl_algos.run.recipes.values import count, flag_or_names

Commands: TypeAlias = "argparse._SubParsersAction[Any]"

ENV_HELP = "A Gymnasium id, module:id, an Atari game such as pong, or a PettingZoo module."
DEVICE_HELP = "auto, cpu, or a device such as gpu, xpu or npu:1. [auto]"
MODEL_HELP = "Your own network: a class or function of (observation_space, action_space)."


def add_training_commands(commands: Commands, own_algo: str | None = None) -> None:
    """Add both, with a subcommand for each algorithm, and for the user's ``module:Recipe``."""
    known = recipes()
    if own_algo is not None:
        known[own_algo] = find_recipe(name_algorithm(own_algo))
    epilog = "ALGO may also be module:Recipe, for an algorithm of your own."
    for command, summary, add_own_flags in (
        ("train", "Train an agent, or resume a run.", _add_train_flags),
        ("tune", "Search for good settings.", _add_tune_flags),
    ):
        parser = commands.add_parser(command, help=summary, epilog=epilog)
        algorithms = parser.add_subparsers(required=True, dest="algo", metavar="ALGO")
        for name, recipe in known.items():
            its_parser = _add_algorithm(algorithms, name, recipe)
            add_own_flags(its_parser)
            _add_shared_flags(its_parser, recipe, shows_search=command == "tune")


def _add_algorithm(algorithms: Commands, name: str, recipe: type[Recipe]) -> ArgumentParser:
    summary = (recipe.__doc__ or "").partition("\n")[0]
    parser = algorithms.add_parser(
        name,
        help=summary.replace("%", "%%"),
        description=summary,
        argument_default=argparse.SUPPRESS,
        usage="%(prog)s ENV [flags]",
    )
    if any(field.name == "dataset" for field in offered_settings(recipe)):
        parser.usage = "%(prog)s [ENV] [flags]"
        text = f"{ENV_HELP} With --dataset it may be left out."
        parser.add_argument("env", metavar="ENV", nargs="?", default=None, help=text)
    else:
        parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    return parser


def _add_train_flags(parser: ArgumentParser) -> None:
    parser.set_defaults(command=_train)
    add = parser.add_argument
    add("--run-dir", metavar="DIR", help="The run's folder; by default a fresh one in runs/.")
    add("--seeds", metavar="0,1,2", help="Train each of these, into DIR/seed-N.")


def _add_tune_flags(parser: ArgumentParser) -> None:
    parser.set_defaults(command=_tune)
    add = parser.add_argument
    add("--trials", metavar="N", help="How many the study is to have in all.")
    add("--study-dir", metavar="DIR", required=True, help="For the trials, and best.json.")
    add("--space", metavar="FILE", help="JSON with the values to try; by default the recipe's.")
    add("--fresh-seeds", metavar="N", help="Score the winner and the defaults on so many. [3]")


def _add_shared_flags(parser: ArgumentParser, recipe: type[Recipe], shows_search: bool) -> None:
    add = parser.add_argument
    add("--resume", action="store_true", help="Go on with the work in DIR.")
    if_exists: dict[str, Any] = {"dest": "resume", "action": "store_const", "const": "auto"}
    add("--resume-if-exists", **if_exists, help="Resume it, or start it if there is none.")
    add("--same-task", action="store_true", help="Resume though the task seems to be another.")
    add("--jobs", metavar="N", help="Seeds or trials side by side. [as many as fit]")
    add("--config", metavar="FILE", help="Read settings from JSON. Flags override them.")
    add("--model", metavar="MODULE:NAME", help=MODEL_HELP)
    add_env_kwargs(parser)
    add_wrappers(parser)
    add("--eval-env", metavar="ENV", help="Evaluate on this environment instead.")
    add("--init-from", metavar="RUN", help="Start from a run, a checkpoint or a policy file.")
    add("--no-progress", dest="progress", action="store_false", help="Print only warnings.")
    settings = parser.add_argument_group("settings")
    for field in offered_settings(recipe):
        flag = f"--{field.name.replace('_', '-')}"
        default = describe_default(recipe, field)
        if shows_search and field.metadata["search"]:
            default = f"tries {json.dumps(field.metadata['search'], default=str)}"
        text = f"{field.metadata['help']} [{default}]".replace("%", "%%")
        if field.metadata["read"] is flag_or_names:
            settings.add_argument(flag, nargs="?", const=True, metavar="KEY,...", help=text)
            off = f"--no-{flag.removeprefix('--')}"
            settings.add_argument(off, dest=field.name, action="store_false", help="Turn it off.")
        elif isinstance(field.default, bool):
            settings.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            settings.add_argument(flag, metavar="X", help=text)


def add_env_kwargs(parser: ArgumentParser) -> None:
    """Add ``--env-kwargs``."""
    parser.add_argument(
        "--env-kwargs", metavar="JSON", type=_json_object, help="For the environment's constructor."
    )


def add_wrappers(parser: ArgumentParser) -> None:
    """Add ``--wrapper``."""
    text = "Put each copy into this wrapper. Repeat it for more, the innermost first."
    parser.add_argument(
        "--wrapper", dest="wrappers", action="append", metavar="MODULE:NAME", help=text
    )


def describe_default(recipe: type[Recipe], field: "dataclasses.Field[Any]") -> str:
    """Return a setting's default, and those of the kinds of task that have another."""
    usual = default_settings(recipe, ["any"])[field.name]
    by_kind = {kind: default_settings(recipe, ["any", kind])[field.name] for kind in TASK_KINDS}
    others = [f"{kind}: {_spell(value)}" for kind, value in by_kind.items() if value != usual]
    return "; ".join([_spell(usual), *others])


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "unset"
    return "unset" if value is None else str(value)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(
            f"""must be a JSON object such as '{{"g": 9.8}}', got {text!r:.200}"""
        )
    return value


def _train(**options: Any) -> None:
    parl_algos.train(**_with_counts(options))


def _tune(**options: Any) -> None:
    print(parl_algos.tune(**_with_counts(options))["config"])


def _with_counts(options: dict[str, Any]) -> dict[str, Any]:
    counts = options.keys() & {"jobs", "trials", "fresh_seeds"}
    return {**options, **{name: count(0)(name, options[name]) for name in counts}}
