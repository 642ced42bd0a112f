"""From an algorithm's name to its recipe."""

import dataclasses
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from parl_algos._base.checks import suggestion
from parl_algos._base.importing import import_named
from parl_algos._base.spelling import option
from parl_algos._recipes.base import Recipe
from parl_algos._recipes.defaults import check_defaults
from parl_algos._recipes.other_names import our_name_for
from parl_algos.errors import InputError, InputTypeError

_RecipeClass = TypeVar("_RecipeClass", bound=type[Recipe])
_READY = (
    *("ppo", "a2c", "impala", "reinforce"),
    *("dqn", "ddpg", "td3", "td7", "sac", "oac", "cql"),
    *("mappo", "maddpg", "qmix"),
)
_REGISTERED: dict[str, type[Recipe]] = {}
_NAMED_BY_MODULE: dict[str, type[Recipe]] = {}


def register_recipe(name: str) -> Callable[[_RecipeClass], _RecipeClass]:
    """Return a decorator that makes a :class:`Recipe` dataclass known to ``train`` and ``load``."""

    def register(recipe: _RecipeClass) -> _RecipeClass:
        _REGISTERED[name.lower()] = recipe
        return recipe

    return register


def recipes() -> dict[str, type[Recipe]]:
    """Return every registered recipe by name, the ready ones first."""
    for name in _READY:
        importlib.import_module(f"parl_algos._recipes.{name}")
    return {name: _REGISTERED[name] for name in (*_READY, *_REGISTERED)}


def name_algorithm(algo: str | type[Recipe]) -> str:
    """Return the name that a run stores for ``algo``, which the user gave, so it is imported."""
    found: object
    if isinstance(algo, type):
        name, found = f"{algo.__module__}:{algo.__qualname__}", algo
    elif ":" in str(algo):
        importlib.import_module("parl_algos._backend")  # Before the user's module imports Paddle.
        name, found = str(algo), import_named("algo", str(algo), "mine:MyRecipe")
    else:
        _checked(algo, find_recipe(algo))
        return algo.lower()
    _NAMED_BY_MODULE[name] = _checked(name, found)
    return name


def adopt_recipe(name: str, recipe: type[Recipe]) -> None:
    """Know a recipe by the name that it has in the process that sent it."""
    (_NAMED_BY_MODULE if ":" in name else _REGISTERED)[name] = recipe


def find_recipe(algo: str) -> type[Recipe]:
    """Return the recipe of a name, which may come from a file: no user's code is imported."""
    found = known_recipe(str(algo))
    if found is not None:
        return found
    if ":" in str(algo):
        name = "module:Recipe" if algo.startswith("__main__:") else algo
        raise InputError(
            "the run used an algorithm of its own, and nothing is imported because a file says so. "
            f"Name it again: {option('algo', name)}"
        )
    hint = suggestion(str(algo).lower(), recipes())
    raise InputError(
        f"algo must be one of {', '.join(recipes())}, or module:Recipe, got {algo!r}.{hint}"
    )


def known_recipe(algo: str) -> type[Recipe] | None:
    """Return the recipe of a name, if it is registered or its module is imported already."""
    if ":" not in algo:
        return recipes().get(algo.lower())
    if algo in _NAMED_BY_MODULE:
        return _NAMED_BY_MODULE[algo]
    module, _, name = algo.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if isinstance(found, type) and issubclass(found, Recipe) else None


def same_algorithm(stored: str, given: str) -> bool:
    """Say whether two names stand for one recipe, which may have moved to another module."""
    if known_recipe(stored) is find_recipe(given):
        return True
    return ":" in stored and stored.partition(":")[2] == find_recipe(given).__qualname__


def read_settings(algo: str, settings: Mapping[str, object]) -> dict[str, Any]:
    """Check and convert some of an algorithm's settings."""
    fields = {field.name: field for field in dataclasses.fields(find_recipe(algo))}
    for name in settings.keys() - fields.keys():
        hint = our_name_for(name, fields) or suggestion(name, fields)
        hint = hint or f" The command `parl-algos train {algo} --help` lists them all."
        raise InputError(f"{algo} has no setting {name!r}.{hint}")
    return {name: fields[name].metadata["read"](name, value) for name, value in settings.items()}


def _checked(name: str, found: object) -> type[Recipe]:
    if not (isinstance(found, type) and issubclass(found, Recipe)):
        raise InputTypeError(
            f"algo {name!r} must be a subclass of RolloutRecipe, ReplayRecipe or Recipe, "
            f"got {found!r:.80}"
        )
    if any(isinstance(value, dataclasses.Field) for value in vars(found).values()):
        raise InputTypeError(
            f"{found.__name__} declares settings, so it needs "
            "@dataclass(frozen=True, kw_only=True) above it"
        )
    for field in dataclasses.fields(found):
        if "read" not in field.metadata:
            raise InputTypeError(
                f"{found.__name__}.{field.name} must be declared as setting(default, help)"
            )
    check_defaults(found)
    return found
