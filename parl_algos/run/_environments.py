"""The environments of a run: the one that it trains on, and the one that it is evaluated on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from parl_algos._base.spelling import option
from parl_algos._envs.source import EnvLike, Source, imports_users_code, resolve
from parl_algos._envs.wrappers import WrapperLike, wrap
from parl_algos._runs.code_names import as_argument, is_code
from parl_algos.errors import InputError


class Environment(NamedTuple):
    """What ``make_env`` needs."""

    env: EnvLike
    env_kwargs: Mapping[str, Any]


def evaluation_environment(
    training: Environment, eval_env: EnvLike | None, wrappers: Sequence[WrapperLike]
) -> Environment:
    """Return ``eval_env`` in the same wrappers, with those of the arguments that it takes."""
    if eval_env is None:
        return training
    source = resolve(eval_env)
    env_kwargs = training.env_kwargs
    if isinstance(source, Source):
        env_kwargs = {key: value for key, value in env_kwargs.items() if source.takes(key)}
    return Environment(wrap(eval_env, wrappers), env_kwargs)


def stored_eval_env(recorded: str, where: str) -> str:
    """Return the id that a file names for evaluations, unless using it would import something."""
    if is_code(recorded) or imports_users_code(recorded):
        raise InputError(
            f"{where} was evaluated on {recorded}, and nothing is imported because a file says "
            f"so. Name it again: {option('eval_env', as_argument(recorded))}"
        )
    return recorded
