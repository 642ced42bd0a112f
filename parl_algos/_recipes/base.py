"""The settings that every run has, and the register of algorithms."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from parl_algos._base.checks import suggestion
from parl_algos._recipes.values import Reader, count, flag, number, optional, sizes, text
from parl_algos.errors import InputError

_R = TypeVar("_R", bound=type["Recipe"])
_RECIPES: dict[str, type["Recipe"]] = {}


def setting(default: Any, help: str, read: Reader | None = None, *, resumable: bool = False) -> Any:
    """Declare a field of a :class:`Recipe`. Its flag and its row in the docs derive from this.

    Args:
        default: The value where the recipe's ``defaults`` give no other.
        help: One sentence.
        read: ``read(name, value)`` checks and converts a value, which may be a flag's text. By
            default the type of ``default`` decides: a bool, a whole number, a number or a string.
        resumable: Whether a resumed run may change it.
    """
    by_type = {bool: flag, int: count(0), float: number(), str: text}
    metadata = {"help": help, "read": read or by_type[type(default)], "resumable": resumable}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """An algorithm's settings, and how they become a model, an agent and a feed.

    A subclass adds fields with :func:`setting`, defines :meth:`build_model` and
    :meth:`build_agent`, and gets its name from :func:`register_recipe`.

    Raises:
        InputError: A setting is out of range.
    """

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Other defaults, by the kind of task. Where several kinds apply, the later one wins.

    The kinds are ``any``, ``continuous``, ``mujoco``, ``atari``, ``recurrent`` and ``dataset``.
    """

    steps: int = setting(
        100_000,
        "Environment steps over all copies, rounded up to whole rollouts.",
        count(),
        resumable=True,
    )
    seed: int = setting(0, "Decides every random draw of the run.", count(0, 2**53))
    num_envs: int = setting(1, "Copies of the environment.", count())
    subprocesses: bool = setting(False, "Step each copy in a process of its own.")
    collectors: int = setting(0, "Share the copies out among this many processes.", count(0, 4096))
    cluster: str | None = setting(
        None,
        "Host the collectors on Ray: local, or a head's host:port.",
        optional(text),
        resumable=True,
    )
    threads: int | None = setting(
        None,
        "Cores to use; by default OMP_NUM_THREADS, or all.",
        optional(count(1, 1024), "auto"),
        resumable=True,
    )
    device: str = setting("auto", "auto, cpu, gpu or gpu:N.", resumable=True)
    checkpoint_every: int = setting(
        25_000, "Steps between checkpoints; 0 saves only at the start and the end.", resumable=True
    )
    eval_every: int = setting(25_000, "Steps between evaluations; 0 is never.", resumable=True)
    eval_episodes: int = setting(10, "Episodes in each evaluation.", count())
    gamma: float = setting(0.99, "The discount.", number(0, 1))
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Hidden layers of the ready network, such as 64,64.", optional(sizes, "auto")
    )
    normalize_obs: bool = setting(False, "Standardise observations by running statistics.")
    normalize_reward: bool = setting(False, "Divide rewards by the deviation of the return.")
    clip_rewards: bool = setting(False, "Learn from the sign of each reward.")
    life_ends_return: bool = setting(False, "Treat a lost life as terminal while learning.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = field.metadata["read"](field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, value)

    def build_model(self, observation_space: Any, action_space: Any, rng: Any) -> Any:
        """Return the ready network for one copy's spaces, with weights drawn from ``rng``."""
        raise NotImplementedError

    def build_agent(self, model: Any, observation_space: Any, action_space: Any, rng: Any) -> Any:
        """Return a :class:`~parl_algos.agents.PolicyAgent` on ``model`` that draws from ``rng``."""
        raise NotImplementedError

    def build_feed(self, agent: Any, env: Any, rng: Any, collector: Any = None) -> Any:
        """Return the :class:`~parl_algos.collect.Feed` that trains ``agent`` on a vector ``env``.

        A run with ``collectors`` passes ``collector``, to be called in the place of
        :class:`~parl_algos.collect.Collector`.
        """
        from parl_algos.collect import Collector

        return (collector or Collector)(
            env,
            agent,
            seed=int(rng.integers(2**31)),
            clip_rewards=self.clip_rewards,
            life_ends_return=self.life_ends_return,
        )

    def check_spaces(self, observation_space: Any, action_space: Any) -> None:
        """Raise an ``InputError`` for spaces that the algorithm cannot use."""


def register_recipe(name: str) -> Callable[[_R], _R]:
    """Return a decorator that makes a :class:`Recipe` dataclass known to ``train`` and ``load``."""

    def register(recipe: _R) -> _R:
        _RECIPES[name.lower()] = recipe
        return recipe

    return register


def recipes() -> dict[str, type[Recipe]]:
    """Return every recipe by name."""
    importlib.import_module("parl_algos._recipes.ready")
    return _RECIPES


def find_recipe(algo: Any) -> type[Recipe]:
    """Return the recipe of an algorithm's name."""
    known = recipes()
    if str(algo).lower() not in known:
        hint = suggestion(str(algo).lower(), known)
        raise InputError(f"algo must be one of {', '.join(known)}, got {algo!r}.{hint}")
    return known[algo.lower()]


def read_settings(algo: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Check and convert some of an algorithm's settings."""
    fields = {field.name: field for field in dataclasses.fields(find_recipe(algo))}
    for name in settings.keys() - fields.keys():
        hint = suggestion(name, fields) or f" See: parl-algos train {algo} --help"
        raise InputError(f"{algo} has no setting {name!r}.{hint}")
    return {name: fields[name].metadata["read"](name, value) for name, value in settings.items()}
