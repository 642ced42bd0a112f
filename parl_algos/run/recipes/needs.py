"""A setting's default for a task, and what it needs in order to have its effect."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from parl_algos._base.checks import suggestion
from parl_algos._base.messages import option
from parl_algos.errors import InputError

if TYPE_CHECKING:
    from parl_algos.agents import PolicyAgent
    from parl_algos.run.recipes.base import Recipe

TASK_KINDS = (
    *("any", "discrete", "continuous", "classic", "box2d", "mujoco", "atari", "benchmark"),
    "discrete_benchmark",
    *("game", "recurrent", "hindsight", "dataset", "no_env", "demos", "init_from"),
)


def default_settings(kind: type[Recipe], tasks: Sequence[str]) -> dict[str, Any]:
    """Return every setting's default on a task of these kinds."""
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    settings = dict(declared)
    # A built-in table is complete: MAPPO, for one, must not get PPO's.
    built_in: type[Recipe] = next(each for each in kind.__mro__ if _is_built_in(each))
    for task in tasks:
        settings.update(built_in.defaults.get(task, {}))
    for subclass in reversed(_users_classes(kind)):
        declared_again = declared.keys() & vars(subclass).keys()
        settings.update({name: declared[name] for name in declared_again})
        for task in tasks:
            settings.update(vars(subclass).get("defaults", {}).get(task, {}))
    return settings


def check_defaults(kind: type[Recipe]) -> None:
    """Refuse a default of a user's recipe that no run would get."""
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    for subclass in _users_classes(kind):
        own_fields = vars(subclass).get("__dataclass_fields__", {})
        for name in declared.keys() & vars(subclass).keys():
            value = vars(subclass)[name]
            if name not in own_fields or own_fields[name].default is not value:
                raise InputError(
                    f"{subclass.__name__}.{name} = {value!r} changes no setting. Write "
                    f'defaults = {{"any": {{"{name}": {value!r}}}}}'
                )
        where = f"{subclass.__name__}.defaults"
        for task, table in vars(subclass).get("defaults", {}).items():
            if task not in TASK_KINDS:
                raise InputError(
                    f"the keys of {where} are kinds of task ({', '.join(TASK_KINDS)}), got "
                    f'{task!r}. For every task, write {{"any": {{"lr": 1e-4}}}}'
                )
            for name in table.keys() - declared.keys():
                hint = suggestion(name, declared)
                raise InputError(f"{where} has {name!r}, which is none of its settings.{hint}")


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("parl_algos.")


def _users_classes(kind: type[Recipe]) -> list[type]:
    return [each for each in kind.__mro__ if not _is_built_in(each)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """A new run, as the ``needs`` of a :func:`setting` see it.

    Attributes:
        recipe: All of its settings.
        asked: The settings that the user chose, with the values as they were given.
        has_own_model: Whether ``model`` takes the place of the built-in network.
        steps_in_threads: Whether the environment is an Atari game, whose copies are threads.
        kinds: The kinds of task that chose the defaults, as in :attr:`Recipe.defaults`.
        initial_config: The config of the policy in ``init_from``; empty without one.
        agent: None in the first check, before anything is built, and the agent in the second.
    """

    recipe: Recipe
    asked: Mapping[str, Any]
    has_own_model: bool = False
    steps_in_threads: bool = False
    kinds: Sequence[str] = ()
    initial_config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    agent: PolicyAgent | None = None


Need = Callable[[str, Setup], str | None]
"""Gets a setting's name. Returns None if it has its effect, and otherwise the cause and remedy."""


def check_needs(setup: Setup) -> None:
    """Refuse a setting that the user chose and would not get.

    Only a new run is checked: a stored one goes on as it was trained.
    """
    for name, obstacle in _obstacles(setup).items():
        raise InputError(f"{option(name, setup.asked[name])} {obstacle}")


def check_search(setup: Setup, tried: Mapping[str, Sequence[Any]]) -> None:
    """Refuse a search in which a trial would not get one of the values that it is ``tried`` for.

    Each value is checked beside the first values of the other settings, and beside their last.
    """
    firsts = {name: values[0] for name, values in tried.items()}
    lasts = {name: values[-1] for name, values in tried.items()}
    for others, (name, values) in itertools.product([firsts, lasts], tried.items()):
        for value in values:
            check_needs(_with_settings(setup, {**others, name: value}))


def without_idle(setup: Setup, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``settings`` less those without an effect, such as the defaults in a stored config."""
    idle = _obstacles(_with_settings(setup, settings))
    return {name: value for name, value in settings.items() if name not in idle}


def _with_settings(setup: Setup, settings: Mapping[str, Any]) -> Setup:
    # Not dataclasses.replace: a trial's other settings, such as batch_size, are suited to it later.
    recipe = copy.copy(setup.recipe)
    read = {name: _read(type(recipe), name, value) for name, value in settings.items()}
    vars(recipe).update(read)
    return dataclasses.replace(setup, recipe=recipe, asked={**setup.asked, **read})


def _obstacles(setup: Setup) -> dict[str, str]:
    """Return the first unmet need of each setting that was asked for."""
    obstacles: dict[str, str] = {}
    for field in dataclasses.fields(setup.recipe):
        value = setup.asked.get(field.name)
        if value is None or (value is False and field.default is False):
            continue  # That asks for nothing.
        for need in field.metadata["needs"]:
            if obstacle := need(field.name, setup):
                obstacles.setdefault(field.name, obstacle)
    return obstacles


def _read(kind: type[Recipe], name: str, value: object) -> Any:
    return kind.__dataclass_fields__[name].metadata["read"](name, value)


def other_than_defaults(kind: type[Recipe], settings: Mapping[str, Any]) -> set[str]:
    """Return the names that somebody chose, among the complete ``settings`` of a stored run."""
    by_task = [default_settings(kind, ["any", task]) for task in TASK_KINDS]
    chosen = set()
    for name, value in settings.items():
        defaults = [each[name] for each in by_task if each[name] is not dataclasses.MISSING]
        if value not in [_read(kind, name, default) for default in defaults]:
            chosen.add(name)
    return chosen


def part_of(feature: str, switch: str, example: object) -> Need:
    """Need a ``feature`` that the setting ``switch`` turns on, as its value ``example`` does.

    The feature is off at the switch's declared default. A user who chose ``switch`` knows whether
    the feature is there, so nothing is refused then. That lets a search try it on and off, with the
    feature's details held fixed.
    """

    def need(name: str, setup: Setup) -> str | None:
        default = setup.recipe.__dataclass_fields__[switch].default
        if switch in setup.asked or vars(setup.recipe)[switch] != default:
            return None
        return (
            f"is for {feature}, which this run does not use. Add {option(switch, example)}, or "
            "leave it out."
        )

    return need


def no_atari_threads(name: str, setup: Setup) -> str | None:
    """Need an environment whose copies can have processes."""
    if not setup.steps_in_threads:
        return None
    return (
        "does not apply to an Atari game, whose copies run side by side in threads. Leave it out; "
        f"for processes, use {option('collectors')}."
    )


def stepped_environment(name: str, setup: Setup) -> str | None:
    """Need a run that plays its own steps."""
    if vars(setup.recipe).get("dataset") is None:
        return None
    return (
        f"changes the steps that a run plays, and the rows of {option('dataset')} are learned as "
        "they are. Change the data, and leave it out."
    )


def optimizer_with_epsilon(name: str, setup: Setup) -> str | None:
    """Need an optimiser that divides by a moment."""
    if setup.recipe.optimizer != "sgd":
        return None
    return f"means nothing to {option('optimizer', 'sgd')}, which has no epsilon. Leave one out."


def built_in_network(name: str, setup: Setup) -> str | None:
    """Need the network that the recipe builds."""
    if not setup.has_own_model:
        return None
    return (
        f"shapes the built-in network, and {option('model')} takes that network's place. Build it "
        "into your model, and leave it out here."
    )


def takes_encoder(name: str, setup: Setup) -> str | None:
    """Need a built-in network, to which the recipe has passed the encoder on."""
    if setup.agent is None:
        return built_in_network(name, setup)
    from parl_algos.models.inputs import has_custom_encoder

    if has_custom_encoder(setup.agent.alg.model):
        return None
    return (
        f"is not in the network that {type(setup.recipe).__name__} builds. Have its build_model "
        "pass encoder=self.encoder to a built-in network."
    )


def same_as_initial_policy(name: str, setup: Setup) -> str | None:
    """Need the value that the weights of ``init_from`` were trained with."""
    if name not in setup.initial_config:
        return None
    trained_with = _read(type(setup.recipe), name, setup.initial_config[name])
    if trained_with == setup.asked[name]:
        return None
    if name == "hidden_sizes" and trained_with is None:
        return (
            None  # It may spell out the built-in sizes. Loading the weights compares their shapes.
        )
    return (
        f"does not fit {option('init_from')}, whose network has {option(name, trained_with)} and "
        "is taken over as it is. Leave one of the two out."
    )


def network_with_state(name: str, setup: Setup) -> str | None:
    """Need a network that is recurrent, whoever built it."""
    if setup.agent is None or setup.agent.state_size:
        return None
    model = type(setup.agent.alg.model).__name__
    example = "RecurrentActorCritic" if setup.agent.memory is None else "RecurrentNetwork"
    return (
        f"gives the built-in network an LSTM, but this run's {model} "
        f"keeps no state. Leave out {option('model')}, or give one with a state_size, such as "
        f"parl_algos.models.{example}."
    )


SHAPES_NETWORK = (built_in_network, same_as_initial_policy)
"""The needs of a setting that only ``build_model`` reads."""
HAS_LSTM = (network_with_state, same_as_initial_policy)
SHAPES_LSTM = (*SHAPES_NETWORK, part_of("an LSTM", "recurrent", True))
