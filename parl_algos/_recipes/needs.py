"""What a setting needs in order to have its effect, and the refusal of one that lacks it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from parl_algos._base.spelling import option
from parl_algos.errors import InputError

if TYPE_CHECKING:
    from parl_algos._recipes.base import Recipe
    from parl_algos.agents import PolicyAgent


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """A new run, as the ``needs`` of a :func:`setting` see it.

    Attributes:
        recipe: All of its settings.
        asked: The settings that the user chose, with the values as they were given.
        has_own_model: Whether ``model`` takes the place of the ready network.
        steps_in_threads: Whether the environment is an Atari game, whose copies are threads.
        initial_config: The config of the policy in ``init_from``; empty without one.
        agent: None in the first check, before anything is built, and the agent in the second.
    """

    recipe: Recipe
    asked: Mapping[str, Any]
    has_own_model: bool = False
    steps_in_threads: bool = False
    initial_config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    agent: PolicyAgent | None = None


Need = Callable[[str, Setup], str | None]
"""Gets a setting's name. Returns None if it has its effect, and otherwise the cause and remedy."""


def check_needs(setup: Setup) -> None:
    """Refuse a setting that the user chose and would not get.

    Only a new run is checked: a stored one goes on as it was trained.
    """
    for field in dataclasses.fields(setup.recipe):
        if field.name not in setup.asked:
            continue
        value = setup.asked[field.name]
        asks_for_nothing = value is None or (value is False and field.default is False)
        if asks_for_nothing:
            continue
        for need in field.metadata["needs"]:
            if obstacle := need(field.name, setup):
                raise InputError(f"{option(field.name, value)} {obstacle}")


def other_than_defaults(kind: type[Recipe], settings: Mapping[str, Any]) -> set[str]:
    """Return the names that somebody chose, among the complete ``settings`` of a stored run."""
    chosen = set()
    for field in dataclasses.fields(kind):
        by_task = [table[field.name] for table in kind.defaults.values() if field.name in table]
        defaults = [
            field.metadata["read"](field.name, default)
            for default in (field.default, *by_task)
            if default is not dataclasses.MISSING
        ]
        if field.name in settings and settings[field.name] not in defaults:
            chosen.add(field.name)
    return chosen


def part_of(feature: str, switch: str, example: object) -> Need:
    """Need a ``feature`` that the setting ``switch`` turns on, as its value ``example`` does.

    The feature is off at the switch's declared default. A user who chose ``switch`` knows whether
    the feature is there, so nothing is refused then. That lets a search try it on and off, with the
    feature's details held fixed.
    """

    def need(name: str, setup: Setup) -> str | None:
        default = getattr(type(setup.recipe), switch)
        if switch in setup.asked or getattr(setup.recipe, switch) != default:
            return None
        return (
            f"is for {feature}, which this run does not use. Add {option(switch, example)}, or "
            "leave it out."
        )

    return need


def ready_network(name: str, setup: Setup) -> str | None:
    """Need the network that the recipe builds."""
    if not setup.has_own_model:
        return None
    return (
        f"shapes the ready network, and {option('model')} takes that network's place. Build it "
        "into your model, and leave it out here."
    )


def same_as_initial_policy(name: str, setup: Setup) -> str | None:
    """Need the value that the weights of ``init_from`` were trained with."""
    if name not in setup.initial_config:
        return None
    fields = {field.name: field for field in dataclasses.fields(setup.recipe)}
    trained_with = fields[name].metadata["read"](name, setup.initial_config[name])
    if trained_with == setup.asked[name]:
        return None
    if name == "hidden_sizes" and trained_with is None:
        return None  # It may spell out the ready sizes. Loading the weights compares their shapes.
    return (
        f"does not fit {option('init_from')}, whose network has {option(name, trained_with)} and "
        "is taken over as it is. Leave one of the two out."
    )


SHAPES_NETWORK = (ready_network, same_as_initial_policy)
"""The needs of a setting that only ``build_model`` reads."""
