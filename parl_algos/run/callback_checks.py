"""Refuse what a user's callback asks for and a run would pass over in silence."""

import dataclasses
import difflib
import inspect
import re
from collections.abc import Collection, Iterator
from types import CodeType

from parl_algos._base.checks import suggestion
from parl_algos._base.messages import option
from parl_algos.agents import PolicyAgent
from parl_algos.agents.actor import GreedyActor
from parl_algos.core import Optimizer
from parl_algos.core.state import held_by
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.registry import our_name_for

HOOKS = ("on_start", "on_update", "on_evaluation", "on_end")
_HOOK_LIKE = re.compile(r"_?(on_|on[A-Z]|before_|after_|init_callback$)")
_OUR_HOOKS = {
    "on_step": "on_update",
    "on_rollout_end": "on_update",
    "on_episode_end": "on_update",
    "on_training_start": "on_start",
    "on_training_end": "on_end",
    "init_callback": "on_start",
}
_AS_ALIKE_AS_A_TYPO = 0.9
_OF_EXPLORATION = ("exploration", "exploration_rate", "epsilon", "eps", "e_greed", "noise", "sigma")


def check_hook(name: str, hook: object) -> None:
    """Refuse a hook that cannot be called with a run, or whose body a call would not run."""
    if not callable(hook):
        raise InputTypeError(f"{name} must be a function that takes the run, got {hook!r:.80}")
    lazy_kinds = (
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
    )
    if any(is_lazy(each) for is_lazy in lazy_kinds for each in (hook, type(hook).__call__)):
        raise lazy_hook_error(name)
    try:
        inspect.signature(hook, follow_wrapped=False).bind("run")
    except TypeError as error:
        raise InputTypeError(f"{name} must take one argument, the run ({error})") from None
    except ValueError:  # Some built-in functions have no signature.
        pass


def lazy_hook_error(name: str) -> InputTypeError:
    """Return the error for a hook that gives a coroutine or a generator."""
    return InputTypeError(
        f"{name} is async or a generator, so its body would never run; make it a plain function"
    )


def check_methods(callback: object, own_hooks: Collection[str]) -> None:
    """Refuse a method that is named like a hook, and that neither a run nor the callback calls.

    ``own_hooks`` are the hooks that the callback defines.
    """
    methods = _methods(callback)
    used = {
        used_name
        for name, method in methods.items()
        for used_name in _names_in(method)
        if used_name != name
    }
    unused = [name for name in methods if name not in used and name not in HOOKS]
    idle = [name for name in unused if _HOOK_LIKE.match(name)]
    if not own_hooks and not idle:
        idle = [name for name in unused if name == "__call__" or not name.startswith("_")]
    if idle:
        ours = _OUR_HOOKS.get(idle[0].lstrip("_"))
        hint = f" Here it is {ours!r}." if ours else suggestion(idle[0], HOOKS)
        raise InputError(
            f"no run calls {type(callback).__name__}.{idle[0]}: the hooks are "
            f"{', '.join(HOOKS)}.{hint} If it is no hook, give it another name."
        )


def check_has_no_hooks(function: object) -> None:
    """Refuse an object that has hooks, but is no ``Callback``."""
    if hooks := [name for name in HOOKS if name in dir(function)]:
        raise InputTypeError(
            f"{type(function).__name__} has {hooks[0]}, so it must be a subclass of "
            "parl_algos.run.Callback"
        )


def _methods(callback: object) -> dict[str, object]:
    """Return its functions by name, without running any property."""
    members = {name: inspect.getattr_static(callback, name, None) for name in dir(callback)}
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member)
        or inspect.ismethod(member)
        or isinstance(member, staticmethod | classmethod)
    }


def _names_in(function: object) -> Iterator[str]:
    """Yield the names and texts in a function's code, that of inner functions included."""
    inner = inspect.unwrap(function)  # type: ignore[arg-type]
    pending = [inner.__code__] if inspect.isfunction(inner) or inspect.ismethod(inner) else []
    while pending:
        code = pending.pop()
        yield from code.co_names
        yield from (each for each in code.co_consts if isinstance(each, str))
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]


class NewAttributes:
    """Watches the built-in parts of an agent for attributes that callbacks add to them."""

    def __init__(self, agent: PolicyAgent, settings: Recipe) -> None:
        self._agent = agent
        self._settings = [field.name for field in dataclasses.fields(settings)]
        parts: dict[str, object] = {"run.agent": agent, "run.agent.alg": agent.alg}
        for held in held_by(agent.alg, Optimizer):
            parts[f"run.agent.alg.{held.path}"] = held.value
        actor = agent.as_actor()
        self._copied_exploration = None
        if isinstance(actor, GreedyActor):
            parts["run.agent.as_actor().exploration"] = actor.exploration
            if settings.collectors:
                self._copied_exploration = actor, actor.exploration
        self._parts = {
            path: part
            for path, part in parts.items()
            if type(part).__module__.startswith("parl_algos.")
        }
        self._known = {path: set(vars(part)) for path, part in self._parts.items()}

    def check(self) -> None:
        """Take back and refuse an attribute that cannot have the effect that was meant."""
        errors = []
        for path, part in self._parts.items():
            if len(vars(part)) == len(self._known[path]):
                continue
            for name in sorted(vars(part).keys() - self._known[path]):
                if error := self._error(path, name):
                    del vars(part)[name]
                    errors.append(error)
            self._known[path] = set(vars(part))
        if self._copied_exploration is not None:
            actor, exploration = self._copied_exploration
            if actor.exploration is not exploration:
                actor.exploration = exploration
                raise InputError(
                    "a callback replaced the exploration, but each collector explores with one "
                    f"of its own; choose it by the run's settings, or use {option('collectors', 0)}"
                )
        if errors:
            raise errors[0]

    def _error(self, path: str, name: str) -> InputError | None:
        part = self._parts[path]
        if name in dir(type(part)):
            return None
        if part is self._agent.alg and name.lstrip("_") in self._agent.state_dict()["algorithm"]:
            return InputError(
                f"a callback added {path}.{name}, with which no checkpoint could be opened again; "
                "keep it in the callback, or in a subclass of the algorithm"
            )
        public = [each for each in self._known[path] if not each.startswith("_")]
        is_meant_to_steer = (
            part not in (self._agent, self._agent.alg)
            or name in (*self._settings, *_OF_EXPLORATION)
            or our_name_for(name, self._settings)
            or difflib.get_close_matches(name, public, cutoff=_AS_ALIKE_AS_A_TYPO)
        )
        if not is_meant_to_steer:
            return None
        return InputError(
            f"a callback set {path}.{name}, which {type(part).__name__} never reads."
            f"{suggestion(name, public)} A callback can set {', '.join(self._steerable())}."
        )

    def _steerable(self) -> list[str]:
        """Return the paths of the exploration, and of the public numbers that are read."""
        explores = isinstance(self._agent.as_actor(), GreedyActor)
        numbers = [
            f"{path}.{name}"
            for path, part in self._parts.items()
            for name, value in vars(part).items()
            if type(value) is float and name in self._known[path]
            if not name.startswith("_") and name != "lr_factor"
        ]
        return [*numbers, "run.agent.as_actor().exploration"] if explores else numbers
