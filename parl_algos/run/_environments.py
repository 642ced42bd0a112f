"""The environments of a run: the one that it trains on, and the one that it is evaluated on."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from parl_algos._envs.source import EnvLike, Source, imports_users_code, resolve
from parl_algos._envs.wrappers import WrapperLike, wrap
from parl_algos._runs.code_names import is_code, may_be_same, name_code
from parl_algos.errors import InputError

_log = logging.getLogger(__name__)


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


def warn_of_other_wrappers(recorded: Sequence[str], given: Sequence[WrapperLike]) -> None:
    """Say so if ``given`` are not the wrappers that a run was trained in."""
    names = [name_code(wrapper) for wrapper in given]
    if len(names) != len(recorded) or not all(map(may_be_same, recorded, names)):
        _log.warning(
            "The run was trained with the wrappers [%s], and these are [%s].",
            ", ".join(recorded),
            ", ".join(names),
        )


def stored_eval_env(recorded: str | None, where: str) -> str | None:
    """Return the id that a file names for evaluations, unless using it would import something."""
    if recorded is not None and (is_code(recorded) or imports_users_code(recorded)):
        name = "module:name" if is_code(recorded) else recorded
        raise InputError(
            f"{where} was evaluated on {recorded}, and nothing is imported because a file says "
            f"so. Name it again: --eval-env {name}, or eval_env= in Python."
        )
    return recorded
