"""Put a recipe's model and agent together, from the run's seed."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from gymnasium import Space

from parl_algos._backend import paddle
from parl_algos._base.former_images import follow_former_rule, former_rule
from parl_algos._base.importing import import_named
from parl_algos._base.spelling import option
from parl_algos._envs.space_limits import check_one_hot_width
from parl_algos._envs.spaces import space_to_json
from parl_algos._paddle.device import place_of
from parl_algos._recipes.base import Recipe, check_number_of_agents, common_setting
from parl_algos._runs.code_names import is_code
from parl_algos.agents import PolicyAgent
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models import MLP
from parl_algos.run._limits import check_network_fits
from parl_algos.run._optimizers import replace_optimizers

if TYPE_CHECKING:
    from paddle.nn import Layer

ModelLike: TypeAlias = Union["Layer", str, Callable[..., "Layer"]]
"""A network, a class or function that makes one, or the ``module:name`` of either."""

_STREAMS = ("model", "agent", "feed", "evaluation", "paddle")


def generator(seed: int, stream: str) -> np.random.Generator:
    """Return one of a run's independent generators."""
    return np.random.default_rng([seed, _STREAMS.index(stream)])


def build_agent(
    recipe: Recipe, model: ModelLike | None, observation_space: Space, action_space: Space
) -> PolicyAgent:
    """Build the agent on Paddle's current device, around the user's model or the ready one."""
    spaces = observation_space, action_space
    check_number_of_agents(recipe, observation_space)
    recipe.check_spaces(*spaces)
    space_to_json(observation_space)  # Refuses the spaces that a run could not save.
    if model is None:
        check_one_hot_width(observation_space)
    check_network_fits(recipe, observation_space, is_ready=model is None)
    paddle.seed(int(generator(recipe.seed, "paddle").integers(1, 2**31)))
    with former_rule(not recipe.images_by_bounds):
        if model is None:
            network = recipe.build_model(*spaces, generator(recipe.seed, "model"))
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
    if activation := common_setting(recipe, "activation"):
        _set_activation(network, activation)
    agent = recipe.build_agent(network, *spaces, generator(recipe.seed, "agent"))
    replace_optimizers(agent.alg, recipe)
    return agent


def _set_activation(network: "Layer", activation: str) -> None:
    layers = network.sublayers(include_self=True)
    stacks = [layer for layer in layers if isinstance(layer, MLP) and len(layer.layers) > 1]
    if not stacks:
        raise InputError(
            f"activation={activation!r} is for the hidden layers of a parl_algos.models.MLP, and "
            "this network has none; leave it out, or give a ready network some hidden_sizes"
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
        signature = inspect.signature(factory)
        for arguments in ((), spaces):
            try:
                signature.bind(*arguments)
            except TypeError:
                continue
            return factory(*arguments)
    raise InputTypeError(
        "model must be a Paddle layer, or a class or function that takes (observation_space, "
        f"action_space) or nothing, got {factory!r:.80}"
    )
