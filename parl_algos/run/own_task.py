"""Give an evaluation the arguments and wrappers with which the agent's run played that task."""

import contextlib
import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import VectorEnv

from parl_algos._base.messages import option
from parl_algos.agents import PolicyAgent
from parl_algos.env.legacy_gym import all_layers
from parl_algos.env.lookup import resolve, wrap
from parl_algos.env.source import EnvLike, Source, WrapperLike, check_env_kwargs, is_env_object
from parl_algos.env.vector import local_copies
from parl_algos.errors import InputError
from parl_algos.run.identity import TaskCode
from parl_algos.run.request import Request
from parl_algos.run.store.code_names import NO_ENV, already_imported, may_be_same, name_code
from parl_algos.run.store.config import check_wrappers_named, stored_arguments
from parl_algos.run.store.fingerprints import only_calls_a_class
from parl_algos.run.task import (
    PLANT,
    Environment,
    RecordedEnv,
    has_other_arguments,
    is_same_environment,
    name_made,
)

_log = logging.getLogger(__name__)
_ADDED_BY_MAKE = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")


class _LiveTask(NamedTuple):
    """What no file holds of a run that this process trained."""

    wrappers: Sequence[WrapperLike]
    env_kwargs: Mapping[str, Any] | None
    digests: Mapping[str, str]


# Beside the agents and not in them, so that an agent can be copied without the user's code.
_LIVE_TASKS: "weakref.WeakKeyDictionary[PolicyAgent, _LiveTask]" = weakref.WeakKeyDictionary()


def remember_task(
    agent: PolicyAgent, request: Request, env_kwargs: Mapping[str, Any] | None
) -> None:
    """Keep the wrappers and arguments that ``agent`` is trained with, for as long as it lives."""
    _LIVE_TASKS[agent] = _LiveTask(request.wrappers, env_kwargs, request.code.digests)


@contextlib.contextmanager
def as_in_run(
    agent: object,
    env: EnvLike,
    env_kwargs: Mapping[str, Any] | None,
    wrappers: Sequence[WrapperLike] | None,
) -> Iterator[Environment]:
    """Give what to play. On the run's own environment, None stands for what the run had."""
    if env_kwargs is not None:
        env_kwargs = check_env_kwargs(env_kwargs)
    code = TaskCode(env, wrappers or ())
    with code.running():
        if isinstance(agent, PolicyAgent) and agent.run_config is not None:
            task = _RunsTask(agent.run_config, _LIVE_TASKS.get(agent))
            env_kwargs, wrappers = task.complete(env, code, env_kwargs, wrappers)
            env = RecordedEnv.of(agent.run_config).as_played(env)
        with TaskCode(env, wrappers or ()).running():  # Now with the run's wrappers.
            yield Environment(wrap(env, wrappers or ()), env_kwargs or {})


def check_has_wrappers(vector: VectorEnv, config: Mapping[str, Any]) -> None:
    """Refuse copies of the run's own environment that visibly lack the run's wrappers."""
    copies = local_copies(vector)
    if not copies or not config.get("wrappers"):
        return
    is_own = is_same_environment(config["env"], name_made(copies[0]))
    if is_own and not _wrappers_inside(copies[0]):
        raise InputError(
            f"the run used the wrappers {', '.join(config['wrappers'])}, and these copies have "
            f"none. Give env as an id or a factory, or {option('wrappers', [])} to do without."
        )


class _RunsTask:
    """The task of an agent's run, as far as its config and this process know it."""

    def __init__(self, config: Mapping[str, Any], live: _LiveTask | None) -> None:
        self._config = config
        self._live = live
        self._wrapper_names: list[str] = config.get("wrappers", [])

    def complete(
        self,
        env: EnvLike,
        code: TaskCode,
        env_kwargs: Mapping[str, Any] | None,
        wrappers: Sequence[WrapperLike] | None,
    ) -> tuple[Mapping[str, Any] | None, Sequence[WrapperLike] | None]:
        """Return the arguments and the wrappers for ``env``, whose ``code`` that is."""
        name = name_code(env)
        is_lambda = "<lambda>" in name
        role = None if is_lambda or is_env_object(env) else self._role_of(name)
        if role is not None:
            if role in self._config.get("code_values", ()) and "env" not in code.digests:
                _log.warning(
                    "The run made %s in a function. This is without any arguments or wrappers "
                    "of that function's; pass it as env to have them.",
                    name,
                )
            env_kwargs = self._arguments(env, env_kwargs, only_those_taken=role == "eval_env")
            return env_kwargs, self._wrappers() if wrappers is None else wrappers
        if isinstance(env, str | type):
            self._warn_of_other_task(name)
            return env_kwargs, wrappers

        # Only a copy shows what any other function makes, and whether it wraps it by itself.
        has_own_arguments = env_kwargs is not None
        if is_lambda:
            env_kwargs = self._arguments(env, env_kwargs, only_those_taken=True)
        source = resolve(env)
        if not isinstance(source, Source):
            return env_kwargs, wrappers
        with contextlib.closing(source.build(env_kwargs or {})) as trial:
            made = name_made(trial)
            inside = _wrappers_inside(trial)
            is_bare = only_calls_a_class(env) or not has_other_arguments(trial.unwrapped.spec)
        role = self._role_of(made)
        if role == "env" and is_bare and not (has_own_arguments or env_kwargs):
            self._check_needs_no_arguments()
        if role is None:
            self._warn_of_other_task(made)
        if role is None or wrappers is not None or not self._wrapper_names:
            return env_kwargs, wrappers
        if not inside or self._is_runs_own_function(role, code):
            return env_kwargs, self._wrappers()
        if all(any(may_be_same(each, name) for each in inside) for name in self._wrapper_names):
            return env_kwargs, None
        raise InputError(
            f"the run used the wrappers {', '.join(self._wrapper_names)}, which this function may "
            f"or may not have inside it. Pass them as {option('wrappers')}, or an empty list."
        )

    def _role_of(self, name: str) -> str | None:
        """Return ``env`` or ``eval_env``, if that of the run has this name."""
        for role in ("env", "eval_env"):
            if self._config.get(role) and is_same_environment(self._config[role], name):
                return role
        return None

    def _check_needs_no_arguments(self) -> None:
        keys = [*(self._config.get("env_kwargs") or ()), *self._config.get("left_out", ())]
        if keys:
            raise InputError(
                f"the run had env_kwargs for {', '.join(map(repr, keys))}, which this function "
                f"does not take. Give env as its class or id, or {option('env_kwargs', {})} to "
                "do without."
            )

    def _is_runs_own_function(self, role: str, code: TaskCode) -> bool:
        return self._live is not None and self._live.digests.get(role) == code.digests.get("env")

    def _arguments(
        self, env: EnvLike, given: Mapping[str, Any] | None, only_those_taken: bool
    ) -> Mapping[str, Any]:
        config = self._config
        # What a policy's file asks for completes its arguments; anything else replaces them.
        if given is not None and given.keys().isdisjoint(config.get("left_out", ())):
            return given
        source = resolve(env)

        def is_taken(key: str) -> bool:
            return not only_those_taken or not isinstance(source, Source) or source.takes(key)

        if self._live is not None and self._live.env_kwargs is not None:
            return {key: value for key, value in self._live.env_kwargs.items() if is_taken(key)}
        stored = config.get("env_kwargs") or {}
        taken = {
            "env_kwargs": {key: value for key, value in stored.items() if is_taken(key)},
            "left_out": [key for key in config.get("left_out", ()) if is_taken(key)],
        }
        return stored_arguments({**config, **taken}, given)

    def _wrappers(self) -> Sequence[WrapperLike]:
        if self._live is not None:
            return self._live.wrappers
        # A file may have nothing called but a wrapper's class, which its name says all about.
        found = [already_imported(name) for name in self._wrapper_names]
        classes = [
            each for each in found if isinstance(each, type) and issubclass(each, gymnasium.Wrapper)
        ]
        check_wrappers_named(self._wrapper_names, len(classes) == len(found), "the run")
        return classes

    def _warn_of_other_task(self, name: str) -> None:
        if self._config["env"] in (NO_ENV, PLANT):
            return
        has_extras = self._wrapper_names or self._config.get("env_kwargs")
        _log.warning(
            "The run was trained on %s, and this is %s%s.",
            self._config["env"],
            name,
            ", which gets none of the run's env_kwargs or wrappers" if has_extras else "",
        )


def _wrappers_inside(env: gymnasium.Env) -> list[str]:
    """Return the names of the wrappers that the user's code has put around an environment."""
    *layers, _ = all_layers(env)
    kinds = [type(layer) for layer in layers]
    own = [kind for kind in kinds if not kind.__module__.startswith("parl_algos.")]
    return [name_code(kind) for kind in own if kind.__name__ not in _ADDED_BY_MAKE]
