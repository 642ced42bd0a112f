"""Put a recipe's model and agent together, from the run's seed."""

import functools
import importlib
import inspect
from typing import Any

import numpy as np

from parl_algos._backend import paddle
from parl_algos._paddle.device import place_of
from parl_algos._recipes.base import Recipe
from parl_algos._runs.config import FACTORY
from parl_algos.errors import InputError, InputTypeError

_STREAMS = ("model", "agent", "feed", "evaluation", "paddle")


def generator(seed: int, stream: str) -> np.random.Generator:
    """Return one of a run's independent generators."""
    return np.random.default_rng([seed, _STREAMS.index(stream)])


def build_agent(recipe: Recipe, model: Any, observation_space: Any, action_space: Any) -> Any:
    """Build the agent on Paddle's current device, around the user's model or the ready one."""
    spaces = observation_space, action_space
    recipe.check_spaces(*spaces)
    paddle.seed(int(generator(recipe.seed, "paddle").integers(1, 2**31)))
    if model is None:
        model = recipe.build_model(*spaces, generator(recipe.seed, "model"))
    elif not isinstance(model, paddle.nn.Layer):
        model = _call_factory(_import(model) if isinstance(model, str) else model, spaces)
    if not isinstance(model, paddle.nn.Layer):
        raise InputTypeError(f"model must give a Paddle layer, got {type(model).__name__}")
    if str(place_of(model)) != str(paddle.zeros([1]).place):
        model.to(device=paddle.get_device())
    for layer in model.sublayers(include_self=True):
        layer.training = True
    return recipe.build_agent(model, *spaces, generator(recipe.seed, "agent"))


def label(code: Any) -> Any:
    """Return how a config records an environment or a model."""
    return code if code is None or isinstance(code, str) else FACTORY


def check_model_named(recorded: str | None, model: Any, where: Any) -> None:
    """Refuse to go on without the user's own network, which no file may cause to be imported."""
    if recorded is not None and model is None:
        name = "module:name" if recorded == FACTORY else recorded
        raise InputError(
            f"{where} used a network of its own, and nothing is imported because a file says so. "
            f"Name it again: --model {name}, or model= in Python."
        )


def _import(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *attribute.split(".")]):
        raise InputError(f"model must be spelled module:name, such as nets:MyModel, got {name!r}")
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"the module of model {name!r} cannot be imported ({error}); run from its folder, or "
            "add that to PYTHONPATH"
        ) from error
    try:
        return functools.reduce(getattr, attribute.split("."), found)
    except AttributeError:
        raise InputError(f"the module {module!r} has no {attribute!r}; check --model") from None


def _call_factory(factory: Any, spaces: tuple[Any, Any]) -> Any:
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
