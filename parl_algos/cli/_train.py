"""``train``: a flag for each setting of each recipe."""

import argparse
import dataclasses
import json
from typing import Any, TypeAlias

import parl_algos
from parl_algos._recipes.base import Recipe
from parl_algos._recipes.registry import find_recipe, name_algorithm, recipes
from parl_algos._recipes.values import optional_flag

Commands: TypeAlias = "argparse._SubParsersAction[Any]"

ENV_HELP = "A Gymnasium id, module:id, or an Atari game such as pong."
MODEL_HELP = "Your own network: a class or function of (observation_space, action_space)."


def add_commands(commands: Commands, own_algo: str | None = None) -> None:
    """Add ``train``, with a subcommand for each algorithm, and for the user's ``module:Recipe``."""
    parser = commands.add_parser(
        "train",
        help="Train an agent, or resume a run.",
        epilog="ALGO may also be module:Recipe, for an algorithm of your own.",
    )
    algorithms = parser.add_subparsers(required=True, dest="algo", metavar="ALGO")
    for name, recipe in recipes().items():
        _add_algorithm(algorithms, name, recipe)
    if own_algo is not None:
        _add_algorithm(algorithms, own_algo, find_recipe(name_algorithm(own_algo)))


def _add_algorithm(algorithms: Commands, name: str, recipe: type[Recipe]) -> None:
    summary = (recipe.__doc__ or "").partition("\n")[0]
    parser = algorithms.add_parser(
        name,
        help=summary.replace("%", "%%"),
        description=summary,
        argument_default=argparse.SUPPRESS,
        usage="%(prog)s ENV [flags]",
    )
    parser.set_defaults(command=_train)
    add = parser.add_argument
    add("env", metavar="ENV", help=ENV_HELP)
    add("--run-dir", metavar="DIR", help="The run's folder; by default a fresh one in runs/.")
    add("--resume", action="store_true", help="Go on with the run in --run-dir.")
    add("--config", metavar="FILE", help="Read settings from JSON. Flags override them.")
    add("--model", metavar="MODULE:NAME", help=MODEL_HELP)
    add_env_kwargs(parser)
    add("--init-from", metavar="RUN", help="Start from another run's weights.")
    add("--no-progress", dest="progress", action="store_false", help="Show no progress bar.")
    settings = parser.add_argument_group("settings")
    for field in dataclasses.fields(recipe):
        flag = f"--{field.name.replace('_', '-')}"
        text = f"{field.metadata['help']} [{describe_default(recipe, field)}]".replace("%", "%%")
        if isinstance(field.default, bool) or field.metadata["read"] is optional_flag:
            settings.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            settings.add_argument(flag, metavar="X", help=text)


def add_env_kwargs(parser: argparse.ArgumentParser) -> None:
    """Add ``--env-kwargs``."""
    parser.add_argument(
        "--env-kwargs", metavar="JSON", type=_json_object, help="For the environment's constructor."
    )


def describe_default(recipe: type[Recipe], field: "dataclasses.Field[Any]") -> str:
    """Return a setting's default, and those of the kinds of task that have another."""
    by_kind = {kind: d[field.name] for kind, d in recipe.defaults.items() if field.name in d}
    usual = by_kind.pop("any", field.default)
    return "; ".join([_spell(usual), *(f"{kind}: {_spell(v)}" for kind, v in by_kind.items())])


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return ",".join(map(str, value))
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
    parl_algos.train(**options)
