"""A source of copies of an environment, which builds each inside its wrappers."""

import functools
import inspect
import os
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import (
    EnvSpec,
    load_env_creator,
)
from gymnasium.vector import VectorEnv

from parl_algos._base.attributes import name_of_code
from parl_algos._base.checks import has_method, suggestion
from parl_algos._base.messages import warn
from parl_algos.env.atari import silence_ale
from parl_algos.env.draws import Draws
from parl_algos.env.legacy_gym import (
    adapt_core,
    as_gymnasium,
    legacy_gym,
    restore_numpy_aliases,
)
from parl_algos.env.registry import retirement
from parl_algos.env.render import log_mujoco_warnings, prepare_rendering
from parl_algos.env.running_statistics import find_running_statistics
from parl_algos.env.team import Team, has_several_agents
from parl_algos.env.turns import Turns, TwoPlayerGame, has_two_equal_players, is_turn_based
from parl_algos.errors import InputError, InputTypeError, MissingPackageError, UserError

EnvLike = str | Callable[..., Any] | gymnasium.Env | VectorEnv
"""An id, a factory, or an environment that is made already."""
_EXTRAS = ("box2d", "mujoco")  # Named as the packages of Gymnasium that need them.
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

WrapperLike = str | Callable[[gymnasium.Env], gymnasium.Env]
"""A class or function that takes an environment and returns one, or its ``module:name``."""


@dataclass(frozen=True)
class Source:
    """A way to build copies of an environment, here or in another process.

    Attributes:
        name: What to call it in messages.
        factory: Takes the environment's keyword arguments.
        spec: Its entry in Gymnasium's registry, if it has one.
        wrappers: What each copy is put into, the innermost first.
        is_resumed: Whether a stored run goes on with it, which nothing new may refuse.
        is_object: Whether the factory always gives the user's own object, which stays open.
        for_one_policy: Whether a game of two equal players is built for self-play, not as a team.
    """

    name: str
    factory: Callable[..., Any]
    spec: EnvSpec | None = None
    wrappers: tuple[Callable[[gymnasium.Env], object], ...] = ()
    is_resumed: bool = False
    is_object: bool = False
    for_one_policy: bool = False

    def __call__(self, **env_kwargs: object) -> gymnasium.Env | VectorEnv:
        """Make one copy, as any factory does."""
        return self.build(env_kwargs)

    def takes(self, keyword: str) -> bool:
        """Say whether the constructor or the factory has this argument."""
        return keyword in self._keywords() or self._takes_any_keyword()

    def names(self, keyword: str) -> bool:
        """As :meth:`takes`, but for a factory alone, and not by way of ``**kwargs``."""
        return self.spec is None and keyword in self._keywords()

    def build(
        self,
        env_kwargs: Mapping[str, Any],
        render: bool = False,
        *,
        draws: Draws | None = None,
        check_wrappers: bool = True,
    ) -> Any:
        """Make one copy with Gymnasium's interface, or a batched simulator, under ``draws``.

        Raises:
            InputError: It cannot be made, or one of its wrappers learns running statistics.
        """
        draws = draws or Draws("trial copy")
        with draws.building():
            env = self._build(env_kwargs, render)
            finding = find_running_statistics(env) if check_wrappers else None
        draws.adopt_generators(env)
        if finding is not None and self.is_resumed:
            warn("running statistics", f"This run goes on as it began, but {finding}.")
        elif finding is not None:
            env.close()
            raise InputError(str(finding))
        return env

    def _build(self, env_kwargs: Mapping[str, Any], render: bool) -> Any:
        silence_ale()
        if legacy_gym():
            restore_numpy_aliases()
        log_mujoco_warnings()
        try:
            arguments = dict(env_kwargs)
            if render and "render_mode" in self._keywords():
                arguments["render_mode"] = "rgb_array"
            if "num_envs" in self._required():
                arguments.setdefault("num_envs", 1)
            made = self.factory(**arguments)
        except UserError:
            raise
        except Exception as error:
            explained = self._explain(error, env_kwargs)
            if explained is None:
                raise
            raise explained from error
        if isinstance(made, VectorEnv):
            batch = functools.reduce(_wrapped, self.wrappers, made)
            return BorrowedBatch(batch) if self.is_object else batch
        if has_several_agents(made):  # PettingZoo's wrappers go around PettingZoo's interface.
            wrapped = functools.reduce(_wrapped, self.wrappers, made)
            team = Team(Turns(wrapped) if is_turn_based(wrapped) else wrapped)
            is_for_self_play = self.for_one_policy and has_two_equal_players(team)
            env: gymnasium.Env = TwoPlayerGame(team) if is_for_self_play else team
        else:
            env = as_gymnasium(made)
            for wrapper in self.wrappers:
                env = as_gymnasium(_wrapped(env, wrapper))
            adapt_core(made)
        if render:
            prepare_rendering(env)
        return Borrowed(env) if self.is_object else env

    def _parameters(self) -> list[inspect.Parameter] | None:
        """Return those of the constructor or the factory, if Python can tell them."""
        creator = self.factory if self.spec is None else self.spec.entry_point
        if isinstance(creator, str):
            creator = load_env_creator(creator)
        try:
            return list(inspect.signature(creator).parameters.values()) if creator else None
        except (TypeError, ValueError):
            return None

    def _keywords(self) -> list[str]:
        named = [p.name for p in self._parameters() or () if p.kind not in _VARIADIC]
        return named if self.spec is None else [*named, "max_episode_steps"]

    def _explain(self, error: Exception, env_kwargs: Mapping[str, Any]) -> UserError | None:
        """Return a short error for the caller's mistakes. A bug keeps its traceback."""
        # Gymnasium raises a constructor's TypeError anew, with all the arguments in its text.
        is_repeated = isinstance(error, TypeError) and isinstance(error.__cause__, TypeError)
        reason = str(error.__cause__ if is_repeated else error)
        entry_point = "" if self.spec is None else str(self.spec.entry_point)
        backend = os.environ.get("MUJOCO_GL")
        if backend and _raised_by_opengl(error):
            return MissingPackageError(
                f"MuJoCo cannot load with MUJOCO_GL={backend}. Unset it, and a backend is chosen"
            )
        # An old version says that it is retired in an ImportError that names no module.
        is_refusal = type(error) is ImportError and error.name is None and error.__cause__ is None
        if (
            is_refusal
            and entry_point.startswith("gymnasium.envs")
            and (old := retirement(self.name))
        ):
            return old
        if type(error).__name__ == "FailedToImport":  # PettingZoo's, which need not be installed.
            return MissingPackageError(f"{self.name} needs a package that is missing: {reason}")
        if isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError):
            cause = error.__cause__ or error
            missing = cause.name if isinstance(cause, ImportError) else None
            family = next((name for name in _EXTRAS if f"envs.{name}" in entry_point), None)
            extra = "mujoco" if missing == "mujoco" else family
            if missing and extra:
                return MissingPackageError(
                    f"{self.name} needs the package {missing!r}. "
                    f'In the parl-algos folder, run: pip install ".[{extra}]"'
                )
            return MissingPackageError(f"{self.name} needs a package that is missing: {reason}")
        if isinstance(error, gymnasium.error.UnregisteredEnv | gymnasium.error.DeprecatedEnv):
            return InputError(f"{self.name} cannot be made: {reason}")
        hint = ""
        if isinstance(error, TypeError):
            known = self._keywords()
            unknown = [key for key in env_kwargs if key not in known]
            if unknown and not self._takes_any_keyword():
                key = unknown[0]
                hint = suggestion(key, known) or f" It takes: {', '.join(known) or 'none'}."
                return InputError(f"env_kwargs[{key!r}] is not an option of {self.name}.{hint}")
            hint = next(filter(None, (suggestion(key, known) for key in unknown)), "")
        if env_kwargs or (isinstance(error, TypeError) and self._required() - {"num_envs"}):
            return InputError(
                f"{self.name} cannot be made with env_kwargs={_shown(env_kwargs):.200} "
                f"({type(error).__name__}: {reason}); check them against its constructor.{hint}"
            )
        return None

    def _takes_any_keyword(self) -> bool:
        parameters = self._parameters()
        return parameters is None or any(p.kind is p.VAR_KEYWORD for p in parameters)

    def _required(self) -> set[str]:
        registered = {} if self.spec is None else self.spec.kwargs
        return {
            p.name
            for p in self._parameters() or ()
            if p.default is p.empty and p.kind not in _VARIADIC and p.name not in registered
        }


class Borrowed(gymnasium.Wrapper):
    """Leaves an environment open, since the user made it and may go on with it."""

    def close(self) -> None:
        pass


class BorrowedBatch(gymnasium.vector.VectorWrapper):
    """The same for a vector environment."""

    def close(self, **kwargs: Any) -> None:
        pass


def is_env_object(env: object) -> bool:
    """Say whether ``env`` is an environment that is made already, or the source of such a one."""
    if isinstance(env, Source):
        return env.is_object
    return not isinstance(env, type | ModuleType) and has_method(env, "step")


def _wrapped(env: Any, wrapper: Callable[[gymnasium.Env], object]) -> Any:
    # Not its repr, which shows a partial's arguments. A study stores its errors.
    function = wrapper.func if isinstance(wrapper, functools.partial) else wrapper
    name = name_of_code(function).rpartition(".")[2]
    try:
        inspect.signature(wrapper).bind(env)
    except TypeError as error:
        raise InputTypeError(
            f"the wrapper {name} must take an environment alone ({error}); give it its other "
            f"arguments in a function, such as `def wrap(env): return {name}(env, ...)`"
        ) from None
    try:
        wrapped = wrapper(env)
    except Exception as error:
        if isinstance(env, VectorEnv):
            raise InputTypeError(
                f"the wrapper {name} failed on this batched simulator ({error!r:.200}); it must "
                "take a vector environment, as those of gymnasium.wrappers.vector do"
            ) from error
        if not has_several_agents(env):
            raise
        # Each of Gymnasium's wrappers fails in a way of its own here, and none names the cause.
        raise InputTypeError(
            f"the wrapper {name} failed on this environment of several agents ({error!r:.200}); it "
            "must take a PettingZoo environment, which Gymnasium's wrappers do not"
        ) from error
    if not has_method(wrapped, "step"):
        raise InputTypeError(f"the wrapper {name} must return an environment, got {wrapped!r:.80}")
    if isinstance(env, VectorEnv) and not isinstance(wrapped, VectorEnv):
        raise InputTypeError(f"the wrapper {name} is for one copy, and this simulator is batched")
    return wrapped


def _shown(env_kwargs: Mapping[str, Any]) -> str:
    """Spell the arguments with only their numbers, since any other value may be a secret."""
    items = [
        f"{key!r}: {repr(value) if isinstance(value, int | float | None) else '...'}"
        for key, value in env_kwargs.items()
    ]
    return "{" + ", ".join(items) + "}"


def _raised_by_opengl(error: Exception) -> bool:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    return any(name.startswith("mujoco.") and name.endswith("gl_context") for name in modules)


def check_env_kwargs(env_kwargs: object) -> dict[str, Any]:
    """Return ``env_kwargs`` as a dict of keyword arguments."""
    if env_kwargs is None:
        return {}
    if not isinstance(env_kwargs, Mapping) or not all(isinstance(k, str) for k in env_kwargs):
        raise InputTypeError(f"env_kwargs must be a dict with string keys, got {env_kwargs!r:.80}")
    return dict(env_kwargs)


def check_wrappers(wrappers: object) -> list[WrapperLike]:
    """Return ``wrappers`` as a list. None is no wrapper, and a single one needs no list."""
    if wrappers is None:
        return []
    listed = list(wrappers) if isinstance(wrappers, list | tuple) else [wrappers]
    for wrapper in listed:
        if not (isinstance(wrapper, str) or callable(wrapper)):
            raise InputTypeError(
                "each of wrappers must be a class or function that takes an environment, or its "
                f"'module:name', got {wrapper!r:.80}"
            )
    return cast(list[WrapperLike], listed)
