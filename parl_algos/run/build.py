"""Put a recipe's model and agent together, from the run's seed, if the machine can hold them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from gymnasium import Space, spaces

from parl_algos._base.checks import can_call_with, import_named
from parl_algos._base.machine import check_fits_in_ram
from parl_algos._base.messages import option
from parl_algos._base.nest import leaves, map_nest
from parl_algos.agents import PolicyAgent
from parl_algos.core.former_images import follow_former_rule, former_rule
from parl_algos.data.spaces import (
    check_critic_only,
    check_one_hot_width,
    nest_of_space,
    space_to_json,
)
from parl_algos.data.teams import blank
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models import MLP
from parl_algos.models.team import agents_of
from parl_algos.ops.backend import paddle
from parl_algos.ops.device import place_of
from parl_algos.run.optimizers import replace_optimizers
from parl_algos.run.recipes.base import Recipe, check_number_of_agents
from parl_algos.run.store.code_names import as_argument, is_code

if TYPE_CHECKING:
    from paddle.nn import Layer

# A weight, its gradient, two moments and a target, in float32, in an actor and in a critic.
_BYTES_PER_WEIGHT = 4 * 5 * 2
# A unit's value and its gradient, in both networks.
_BYTES_PER_UNIT = 4 * 2 * 2
_BYTES_PER_STEP = 500  # Python's objects around the arrays of one step.
_IMAGE_FEATURES = 512

ModelLike: TypeAlias = Union["Layer", str, Callable[..., "Layer"]]
"""A network, a class or function that makes one, or the ``module:name`` of either."""

_STREAMS = ("model", "agent", "feed", "evaluation", "paddle", "opponents")


def check_network_fits(recipe: Recipe, observation_space: Space, is_built_in: bool) -> None:
    """Refuse a built-in network, or a batch for any network, that cannot be held."""
    settings = vars(recipe)  # Only some recipes have those below.
    parts = leaves(nest_of_space(observation_space))
    widths = list(recipe.hidden_sizes or ()) if is_built_in else []
    if is_built_in:
        inputs = sum(map(_least_width, parts))
        lstm = settings.get("lstm_size", 0) if settings.get("recurrent") else 0
        layers = itertools.pairwise([lstm or inputs, *widths])
        weights = sum(first * second for first, second in layers) + 4 * lstm * (inputs + lstm)
        names = f"hidden_sizes={recipe.hidden_sizes}" + (f" and lstm_size={lstm}" if lstm else "")
        check_fits_in_ram(f"a network with {names}", weights * _BYTES_PER_WEIGHT, "make it smaller")

    obs_bytes = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
    row_bytes = 2 * obs_bytes + sum(widths) * _BYTES_PER_UNIT
    steps = settings.get("rollout_steps", 1)
    check_fits_in_ram(
        f"a rollout of rollout_steps={steps} in num_envs={recipe.num_envs}",
        steps * (recipe.num_envs * row_bytes + _BYTES_PER_STEP),
        "lower one of them",
    )
    rows = settings.get("batch_size", 0)
    n_step = settings.get("n_step", 1)
    check_fits_in_ram(
        f"a batch of batch_size={rows}" + (f" and n_step={n_step}" if n_step > 1 else ""),
        rows * (row_bytes + 16 * n_step),
        "make it smaller",
    )


def _least_width(space: Space) -> int:
    """Return the fewest numbers that the built-in encoder makes of one part of an observation."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    shape = space.shape or ()
    return min(math.prod(shape), _IMAGE_FEATURES) if len(shape) > 1 else math.prod(shape)


def generator(seed: int, stream: str) -> np.random.Generator:
    """Return one of a run's independent generators."""
    return np.random.default_rng([seed, _STREAMS.index(stream)])


def build_agent(
    recipe: Recipe, model: ModelLike | None, observation_space: Space, action_space: Space
) -> PolicyAgent:
    """Build the agent on Paddle's current device, around the user's model or the built-in one."""
    spaces = observation_space, action_space
    check_number_of_agents(recipe, observation_space)
    recipe.check_spaces(*spaces)
    space_to_json(observation_space)  # Refuses the spaces that a run could not save.
    _check_encoder_named(recipe)
    is_built_in = model is None and recipe.encoder is None
    if is_built_in:
        check_one_hot_width(observation_space)
    check_network_fits(recipe, observation_space, is_built_in)
    paddle.seed(int(generator(recipe.seed, "paddle").integers(1, 2**31)))
    with former_rule(not recipe.images_by_bounds):
        if model is None:
            network = recipe._build_network(*spaces, generator(recipe.seed, "model"))
        else:
            factory = import_model(model) if isinstance(model, str) else model
            network = _call_factory(factory, spaces)
    if not isinstance(network, paddle.nn.Layer):
        raise InputTypeError(f"model must give a Paddle layer, got {type(network).__name__}")
    if not recipe.images_by_bounds:
        follow_former_rule(network)  # The user may have built it beforehand.
    if str(place_of(network)) != str(paddle.zeros([1]).place):
        network.to(device=paddle.get_device())
    if not network.training:
        _set_training(network)
    if recipe.activation:
        _set_activation(network, recipe.activation)
    if recipe.critic_only:
        own_spaces = agents_of(observation_space).values() if recipe._for_teams else spaces[:1]
        check_critic_only(recipe.critic_only, list(own_spaces))
        network.critic_only = recipe.critic_only  # As a built-in network says by itself.
    agent = recipe.build_agent(network, *spaces, generator(recipe.seed, "agent"))
    replace_optimizers(agent.alg, recipe)
    if recipe.critic_only:
        _check_policy_does_without(recipe.critic_only, agent)
    return agent


def _check_policy_does_without(keys: Sequence[str], agent: PolicyAgent) -> None:
    """Try the policy now, or a run could end with one that cannot be served."""
    actor = agent.as_actor()
    if actor.observations.visible is actor.observations:
        raise InputError(
            f"{type(agent.alg).__name__} acts by another model than the one that it was given. "
            f"Set that one's critic_only to {list(keys)} too"
        )
    obs = map_nest(lambda part: np.asarray(blank(part))[None], actor.observations.visible.structure)
    try:
        actor.step(obs)
    except (KeyError, ValueError) as error:
        raise InputError(
            f"with {option('critic_only', list(keys))}, the policy of "
            f"{type(agent.alg.model).__name__} must act without those keys, and it fails "
            f"({type(error).__name__}: {error!s:.200})"
        ) from error


def with_imported_encoder(settings: Mapping[str, object]) -> dict[str, Any]:
    """Return settings that the user gave, and no file, with the encoder that they name."""
    encoder = settings.get("encoder")
    if not isinstance(encoder, str) or encoder.lower() == "none":
        return dict(settings)
    return {**settings, "encoder": import_named("encoder", encoder, "nets:MyEncoder")}


def _check_encoder_named(recipe: Recipe) -> None:
    if isinstance(recipe.encoder, str):
        raise InputError(
            "the run used an encoder of its own, and nothing is imported because a file says so. "
            f"Name it again: {option('encoder', as_argument(recipe.encoder))}"
        )


def _set_activation(network: "Layer", activation: str) -> None:
    layers = network.sublayers(include_self=True)
    stacks = [layer for layer in layers if isinstance(layer, MLP) and len(layer.layers) > 1]
    if not stacks:
        raise InputError(
            f"activation={activation!r} is for the hidden layers of a parl_algos.models.MLP, and "
            "this network has none; leave it out, or give a built-in network some hidden_sizes"
        )
    for stack in stacks:
        stack.set_activation(activation)


def _set_training(layer: "Layer") -> None:
    """Undo a whole model's ``eval()``, but for the parts that the user has frozen."""
    parameters = dict(layer.named_parameters())
    has_weights = any(name.endswith("weight") for name in parameters)
    if not (has_weights and all(p.stop_gradient for p in parameters.values())):
        layer.training = True
        for child in layer.children():
            _set_training(child)


def check_model_named(recorded: str | None, model: object, where: str) -> None:
    """Refuse to go on without the user's own network, which no file may cause to be imported."""
    if recorded is not None and model is None:
        name = "module:name" if is_code(recorded) else recorded
        raise InputError(
            f"{where} used a network of its own, and nothing is imported because a file says so. "
            f"Name it again: {option('model', name)}"
        )


def import_model(name: str) -> object:
    """Return the layer or the factory that the user has named as ``module:name``."""
    return import_named("model", name, "nets:MyModel")


def _call_factory(factory: object, spaces: tuple[Space, Space]) -> Any:
    if isinstance(factory, paddle.nn.Layer):
        return factory
    if callable(factory):
        for arguments in ((), spaces):
            if can_call_with(factory, *arguments):
                return factory(*arguments)
    raise InputTypeError(
        "model must be a Paddle layer, or a class or function that takes (observation_space, "
        f"action_space) or nothing, got {factory!r:.80}"
    )
