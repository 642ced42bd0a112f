"""What a file that is made to be handed over holds of its run's config.

That is what acting needs, the environment's name and its numeric arguments. Any other text of the
user's may be a secret or a path, and a hash of one may be guessed, so neither is there.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from parl_algos._recipes.base import Recipe
from parl_algos._recipes.registry import find_recipe
from parl_algos._runs.code_names import is_code
from parl_algos._runs.config import NETWORK_SETTINGS, VERSION
from parl_algos._runs.env_kwargs import exact_values
from parl_algos.errors import UserError

_NEEDED_TO_ACT = ("algo", "env", "wrappers", "model", "atari", "versions")
# Whether a run has these decides how it is built and played, but what they say does not.
_BLANKED = ("run_id", "dataset")
_BLANK = "<left out>"
_TRAINING_METHODS = ("build_feed", "check_spaces", "_settle")


def config_to_share(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``config`` without the user's texts. ``left_out`` names the lacking ``env_kwargs``."""
    shared: dict[str, Any] = {"format_version": VERSION}
    shared |= {key: config[key] for key in _NEEDED_TO_ACT if key in config}
    shared |= _numeric_arguments(config)
    recipe = find_recipe(config["algo"])
    for field in dataclasses.fields(recipe):
        if field.name in config and _may_be_shared(recipe, field, config[field.name]):
            shared[field.name] = config[field.name]
    return shared | {key: _BLANK for key in _BLANKED if config.get(key)}


def _numeric_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    literals = config.get("env_literals", {})
    kept = {}
    left_out = list(config.get("left_out", ()))
    for key, value in (config.get("env_kwargs") or {}).items():
        try:
            # JSON makes text of a dict's numeric keys, so go by the value that was given.
            is_numeric = _has_no_text(exact_values({key: value}, literals)[key])
        except UserError:
            is_numeric = False
        if is_numeric:
            kept[key] = value
        else:
            left_out.append(key)
    exact = exact_values(kept, literals)
    kept_literals = {key: repr(exact[key]) for key in kept if key in literals}
    return {"env_kwargs": kept, "env_literals": kept_literals, "left_out": left_out}


def _may_be_shared(recipe: type[Recipe], field: "dataclasses.Field[Any]", value: object) -> bool:
    if _has_no_text(value) or field.name in NETWORK_SETTINGS:
        return True
    if is_code(str(value)):
        return False
    own_classes = [kind for kind in recipe.__mro__ if not kind.__module__.startswith("parl_algos.")]
    if any(field.name in inspect.get_annotations(kind) for kind in own_classes):
        return any(field.name in _names_used_to_build(kind) for kind in own_classes)
    return _is_a_choice(field)


def _is_a_choice(field: "dataclasses.Field[Any]") -> bool:
    """Say whether a built-in setting takes only words of ours, such as ``adamw``."""
    try:
        field.metadata["read"](field.name, "any text")
    except UserError:
        return True
    return False


def _names_used_to_build(kind: type) -> set[str]:
    """Return the attributes that the methods read with which a user's recipe builds its agent."""
    names: set[str] = set()
    for name, member in vars(kind).items():
        method = member.fget if isinstance(member, property) else member
        # A dataclass's own methods, such as __eq__, read every field.
        if inspect.isfunction(method) and not name.startswith(("__", *_TRAINING_METHODS)):
            inner = filter(inspect.iscode, method.__code__.co_consts)
            names.update(method.__code__.co_names, *(code.co_names for code in inner))
    return names


def _has_no_text(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_has_no_text, value.items()))
    if isinstance(value, list | tuple):
        return all(map(_has_no_text, value))
    return isinstance(value, int | float | None)
