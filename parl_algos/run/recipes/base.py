"""The settings that every run has."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from parl_algos._base.checks import MOST_COPIES, MOST_EPISODES, suggestion
from parl_algos._base.messages import option
from parl_algos.errors import InputError
from parl_algos.run.recipes.needs import (
    SHAPES_NETWORK,
    Need,
    Setup,
    default_settings,
    no_atari_threads,
    same_as_initial_policy,
    stepped_environment,
    takes_encoder,
)
from parl_algos.run.recipes.values import (
    Reader,
    Schedule,
    choice,
    code_or_name,
    count,
    flag,
    flag_or_names,
    names,
    number,
    optional,
    read_schedule,
    size,
    sizes,
    text,
)

if TYPE_CHECKING:
    from gymnasium import Space
    from gymnasium.vector import VectorEnv
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.agents import PolicyAgent
    from parl_algos.collect import Feed

GAME_COLUMNS = ("win_rate", "draw_rate", "loss_rate", "elo")
_FIXED_COLUMNS = ("mean_return", "std_return", "success_rate", *GAME_COLUMNS, "step", "seconds")
_OTHER_NAMES = {
    "return": "mean_return",
    "reward": "mean_return",
    "mean_reward": "mean_return",
    "episode_return": "mean_return",
    "is_success": "success_rate",
    "success": "success_rate",
}

RAW_UNITS = {"normalize_obs": False, "normalize_reward": False}
"""For a recipe that was tuned in the very units of a known task."""
_ACTIVATIONS = ("relu", "tanh", "elu", "gelu", "silu", "leaky_relu")
_LR_DECAY_HELP = "Let the learning rate fall linearly to 0."
_UNUSED = "Not used by this algorithm."


class Objective(NamedTuple):
    """A column of ``evaluations.csv``, and whether more of it is better."""

    column: str = "mean_return"
    maximize: bool = True

    @classmethod
    def of(cls, maximize: str | None, minimize: str | None) -> Objective:
        """Read the two keywords, of which at most one may be given.

        Raises:
            InputError: Both are given, or the key can be no column of ``evaluations.csv``.
        """
        if maximize is not None and minimize is not None:
            raise InputError(
                f"give {option('maximize', maximize)} or {option('minimize', minimize)}, not both"
            )
        if minimize is not None:
            return cls(_check_column("minimize", minimize), maximize=False)
        return cls() if maximize is None else cls(_check_column("maximize", maximize))

    def as_option(self) -> str:
        """Return it as the user gave it, for a message."""
        return option("maximize" if self.maximize else "minimize", self.column)

    def merit(self, value: float) -> float:
        """Return a value of the column with the sign that makes higher better."""
        return value if self.maximize else -value


def _check_column(keyword: str, column: object) -> str:
    hint = ""
    if isinstance(column, str):
        group, _, key = column.partition("/")
        if column in _FIXED_COLUMNS or (group in ("info", "return") and key):
            return column
        bare = column.removeprefix("eval/")  # TensorBoard's tags start so.
        hint = suggestion(_OTHER_NAMES.get(bare, bare), _FIXED_COLUMNS)
        if not hint and bare.rstrip("/") not in ("", "info", "return"):
            meant = bare if bare.startswith(("info/", "return/")) else f"info/{bare}"
            hint = f" Did you mean {meant!r}?"
    raise InputError(
        f"{option(keyword)} must be a column of evaluations.csv: mean_return, std_return, "
        f"success_rate, a game's elo or win_rate, info/KEY for a key of an episode's last info, or "
        f"return/AGENT; got {column!r}.{hint}"
    )


def setting(
    default: object,
    help: str,
    read: Reader | None = None,
    *,
    resumable: bool = False,
    search: Mapping[str, float] | Sequence[object] | None = None,
    needs: Need | Sequence[Need] = (),
) -> Any:
    """Declare a field of a :class:`Recipe`. Its flag and its row in the docs derive from this.

    Args:
        default: The value where the recipe's ``defaults`` give no other.
        help: One sentence.
        read: ``read(name, value)`` checks and converts a value, which may be a flag's text. By
            default the type of ``default`` decides: a bool, a whole number, a number or a string.
        resumable: Whether a resumed run may change it.
        search: What ``tune`` tries unless it is given a space: a list of values, or a range such as
            ``{"low": 1e-5, "high": 1e-2, "log": True}``.
        needs: One or more functions ``need(name, setup)`` of the setting's name and a new run's
            :class:`Setup`. Each returns None if the setting has its effect there, and otherwise
            the rest of a sentence that starts with the setting, such as ``"needs a dataset"``. A
            run for which the user chose the setting is then refused with that sentence.
    """
    by_type = {bool: flag, int: count(0), float: number(), str: text}
    metadata = {
        "help": help,
        "read": read or by_type[type(default)],
        "resumable": resumable,
        "search": search,
        "needs": (needs,) if callable(needs) else tuple(needs),
    }
    return dataclasses.field(default=default, metadata=metadata)


def unused(value: object, why: str, *, acts_as_value: bool = True) -> Any:
    """Declare again an inherited setting that an algorithm does not read. No help lists it.

    Args:
        value: What the run's config holds.
        why: A clause about the algorithm, for the refusal.
        acts_as_value: Whether a user who asks for ``value`` gets it all the same.
    """

    def nothing_else(name: str, setup: Setup) -> str | None:
        from parl_algos.run.recipes.registry import algorithms_with

        if acts_as_value and setup.asked[name] == value:
            return None
        algorithm = type(setup.recipe).__name__.removesuffix("Recipe")
        return f"would do nothing. {algorithm} {why}. Leave it out.{algorithms_with(name)}"

    return setting(value, _UNUSED, lambda name, given: given, needs=nothing_else)


def _adamw(name: str, setup: Setup) -> str | None:
    optimizer = setup.recipe.optimizer
    if optimizer == "adamw" or setup.asked[name] == 0:
        return None
    return f"needs {option('optimizer', 'adamw')}: {optimizer} does not decay weights."


def _built_in_board(name: str, setup: Setup) -> str | None:
    from parl_algos.models.board import has_board

    if not setup.asked[name]:
        return None
    if setup.recipe.encoder is not None:
        return (
            f"shapes the built-in encoder, and {option('encoder')} takes its place. Leave one out."
        )
    if setup.agent is not None and not has_board(setup.agent.observation_space):
        return "would do nothing: no part of the observation is a board. Leave it out."
    return None


def lr_decay_setting() -> Any:
    """Declare ``lr_decay``, which is a way to say ``lr_schedule="linear"``."""

    def no_other_schedule(name: str, setup: Setup) -> str | None:
        if not setup.asked[name] or setup.recipe.lr_schedule in (None, "linear"):
            return None
        return f"and {option('lr_schedule')} both say how the learning rate changes. Keep one."

    return setting(True, _LR_DECAY_HELP, needs=no_other_schedule)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """An algorithm's settings, and how they become a model, an agent and a feed.

    A subclass adds fields with :func:`setting`, defines :meth:`build_model` and
    :meth:`build_agent`. ``train`` takes it as it is, as ``"module:Recipe"``, or by a name from
    :func:`register_recipe`.

    Raises:
        InputError: A setting is out of range.
    """

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Other defaults, by the kind of task. Where several kinds apply, the later one wins.

    A subclass lists only what it changes. That wins over all that it inherits, and the rest stays.

    The kinds are ``any``; ``continuous`` if any action is, and otherwise ``discrete``; ``classic``,
    ``box2d`` and ``mujoco``, for Gymnasium's own tasks of those families; ``benchmark``, for one of
    those that no wrapper or argument has changed, and ``discrete_benchmark`` if it is both;
    ``atari``, in the place of all those but ``any``; ``game``, if it is turn-based; ``recurrent``,
    ``hindsight`` and ``dataset``; ``no_env``, for a data set without an environment; ``demos`` and
    ``init_from``.
    """

    _for_teams: ClassVar[bool] = False

    steps: int = setting(
        100_000,
        "Environment steps over all copies, rounded up to whole rollouts.",
        size(10**18),
        resumable=True,
    )
    seed: int = setting(0, "Decides every random draw of the run.", count(0, 2**53))
    num_envs: int = setting(1, "Copies of the environment.", size(MOST_COPIES))
    subprocesses: bool = setting(
        False, "Step each copy in a process of its own.", needs=no_atari_threads
    )
    collectors: int = setting(0, "Share the copies out among this many processes.", count(0, 4096))
    cluster: str | None = setting(
        None,
        "Host the collectors, or else the seeds or trials, on Ray: local, or a head's host:port.",
        optional(text),
        resumable=True,
    )
    threads: int | None = setting(
        None,
        "Cores to use; by default OMP_NUM_THREADS, or all.",
        optional(count(1, 1024), "auto"),
        resumable=True,
    )
    device: str = setting(
        "auto", "auto, cpu, or a device such as gpu, xpu or npu:1.", resumable=True
    )
    checkpoint_every: int = setting(
        25_000, "Steps between checkpoints; 0 saves only at the start and the end.", resumable=True
    )
    eval_every: int = setting(25_000, "Steps between evaluations; 0 is never.", resumable=True)
    eval_episodes: int = setting(10, "Episodes in each evaluation.", size(MOST_EPISODES))
    eval_seed: int | None = setting(
        1_000_000,
        "Decides the evaluations' episodes; none gives each seed episodes of its own.",
        optional(count(0, 2**53)),
    )
    maximize: str | None = setting(
        None,
        "The evaluations' column that decides the best, such as info/laps; by default mean_return.",
        optional(text),
    )
    minimize: str | None = setting(
        None, "The same where less is better, such as info/cost.", optional(text)
    )
    stop_at_return: float | None = setting(
        None,
        "End the run at an evaluation whose mean is this high.",
        optional(number()),
        resumable=True,
    )
    log_info: tuple[str, ...] = setting(
        (), "Keys of each episode's last info to log, such as cost,laps.", names, resumable=True
    )
    gamma: float = setting(
        0.99, "The discount.", number(0, 1), search=(0.95, 0.98, 0.99, 0.995, 0.999)
    )
    optimizer: str = setting(
        "adam", "adam, adamw, rmsprop or sgd.", choice("adam", "adamw", "rmsprop", "sgd")
    )
    weight_decay: float = setting(
        0.01, "With adamw: how fast matrices shrink.", number(0), needs=_adamw
    )
    lr_schedule: str | Schedule | None = setting(
        None,
        "constant, linear or cosine: scales every learning rate, in the place of lr_decay.",
        optional(read_schedule, "auto"),
    )
    activation: str | None = setting(
        None,
        f"Of the built-in network's hidden layers: {', '.join(_ACTIVATIONS)}.",
        optional(choice(*_ACTIVATIONS), "auto"),
        needs=same_as_initial_policy,
    )
    hidden_sizes: tuple[int, ...] | None = setting(
        None,
        "Hidden layers of the built-in network, such as 64,64.",
        optional(sizes, "auto"),
        needs=SHAPES_NETWORK,
    )
    encoder: str | Callable[[Space], Layer] | None = setting(
        None,
        "Your own first layers for the built-in network, as module:name; load needs it again.",
        optional(code_or_name),
        needs=takes_encoder,
    )
    board_channels: int = setting(
        0,
        "Above 0, a board of small planes gets a convolutional network of this width.",
        count(0, 1024),
        needs=(*SHAPES_NETWORK, _built_in_board),
    )
    critic_only: tuple[str, ...] = setting(
        (),
        "Keys of the observation that only critics see, such as true_state.",
        names,
        needs=same_as_initial_policy,
    )
    any_image_layout: bool = setting(
        True,
        "A CNN for grey, stacked and float images too, and not only for uint8 with 3 axes.",
        needs=SHAPES_NETWORK,
    )
    images_by_bounds: bool = setting(
        True,
        "Scale every image by its bounds. Without it, only pixels' usual ranges get a CNN.",
        needs=same_as_initial_policy,
    )
    normalize_obs: bool | tuple[str, ...] = setting(
        True, "Standardise observations by running statistics, or only these keys.", flag_or_names
    )
    normalize_reward: bool = setting(True, "Scale rewards by the deviation of the return.")
    clip_rewards: bool = setting(
        False, "Learn from the sign of each reward.", needs=stepped_environment
    )
    life_ends_return: bool = setting(
        False, "Treat a lost life as terminal while learning.", needs=stepped_environment
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = field.metadata["read"](field.name, vars(self)[field.name])
            object.__setattr__(self, field.name, value)
        column = self.objective.column
        if column.startswith("info/"):
            keys = (*self.log_info, column.removeprefix("info/"))
            object.__setattr__(self, "log_info", names("log_info", keys))

    @property
    def objective(self) -> Objective:
        """What ``maximize`` or ``minimize`` ask for."""
        return Objective.of(self.maximize, self.minimize)

    @property
    def schedule(self) -> str | Schedule | None:
        """What scales every learning rate: ``lr_schedule``, or ``linear`` for ``lr_decay``."""
        decays = _has_lr_decay(type(self)) and vars(self)["lr_decay"]
        return self.lr_schedule or ("linear" if decays else None)

    def build_model(self, observation_space: Space, action_space: Space, rng: Generator) -> Layer:
        """Return the built-in network for one copy's spaces, with weights drawn from ``rng``."""
        raise NotImplementedError(f"{type(self).__name__} does not define build_model")

    def build_agent(
        self, model: Layer, observation_space: Space, action_space: Space, rng: Generator
    ) -> PolicyAgent:
        """Return a :class:`~parl_algos.agents.PolicyAgent` on ``model`` that draws from ``rng``."""
        raise NotImplementedError(f"{type(self).__name__} does not define build_agent")

    def build_feed(
        self,
        agent: PolicyAgent,
        env: VectorEnv,
        rng: Generator,
        collector: Callable[..., Feed] | None = None,
    ) -> Feed:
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

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Raise an ``InputError`` for spaces that the algorithm cannot use."""

    def _build_network(
        self, observation_space: Space, action_space: Space, rng: Generator
    ) -> Layer:
        """Return the network of a run that has none of the user's."""
        return self.build_model(observation_space, action_space, rng)

    @classmethod
    def _follow_copies(
        cls, defaults: dict[str, Any], copies: int, given: Mapping[str, Any]
    ) -> float:
        """Suit ``defaults`` to so many copies; return how many times more steps an update takes."""
        return 1.0

    @classmethod
    def _settle(cls, settings: dict[str, Any], given: Mapping[str, Any]) -> None:
        """Look over a new run's ``settings``, and suit those not ``given`` to the rest."""


def agent_options(recipe: Recipe, rng: Generator) -> dict[str, Any]:
    """Return the keyword arguments that every built-in agent takes."""
    return {
        "normalize_obs": recipe.normalize_obs,
        "normalize_reward": recipe.normalize_reward,
        "seed": rng,
    }


def input_options(recipe: Recipe, observation_space: Space) -> dict[str, Any]:
    """Return the keyword arguments that every built-in network with a critic takes."""
    from parl_algos.models.board import BoardEncoder, has_board

    encoder = recipe.encoder
    if encoder is None and recipe.board_channels and has_board(observation_space):
        encoder = functools.partial(BoardEncoder, channels=recipe.board_channels)
    return {"encoder": encoder, "critic_only": recipe.critic_only}


def check_number_of_agents(recipe: Recipe, observation_space: Space) -> None:
    """Refuse a team for an algorithm of one agent, and the reverse."""
    from parl_algos.data.teams import is_team

    if is_team(observation_space) and not recipe._for_teams:
        raise InputError(
            "this environment has several agents, and this algorithm trains one. "
            "Use mappo, maddpg or qmix. Only a turn-based game of two players with equal spaces "
            "trains by self-play."
        )
    if recipe._for_teams and not is_team(observation_space):
        raise InputError(
            "this algorithm trains several agents, and needs a PettingZoo environment such as "
            "mpe2.simple_spread_v4. For one agent, use ppo."
        )


def offered_settings(kind: type[Recipe]) -> list[dataclasses.Field[Any]]:
    """Return the fields that help lists and ``tune`` may search."""
    return [field for field in dataclasses.fields(kind) if field.metadata["help"] != _UNUSED]


def _has_lr_decay(kind: type[Recipe]) -> bool:
    """A user's own setting of that name is for their algorithm to read."""
    field = kind.__dataclass_fields__.get("lr_decay")
    return field is not None and field.metadata["help"] is _LR_DECAY_HELP


def with_defaults(
    kind: type[Recipe],
    tasks: Sequence[str],
    given: Mapping[str, Any],
    *,
    follows_copies: bool = False,
) -> Recipe:
    """Lay the ``given`` settings over a recipe's defaults for these kinds of task.

    ``follows_copies`` is for an environment that brings its own number of copies, such as 1 or
    4,096, for which no default was chosen.
    """
    settings = default_settings(kind, tasks)
    if follows_copies:
        growth = kind._follow_copies(settings, given.get("num_envs", settings["num_envs"]), given)
        settings["steps"] = round(settings["steps"] * growth)
        for interval in ("checkpoint_every", "eval_every"):
            settings[interval] = round(settings[interval] * max(growth / 4, 1))
    if given.get("minimize"):
        settings["maximize"] = None
    settings.update(given)
    kind._settle(settings, given)
    if settings["lr_schedule"] and _has_lr_decay(kind):
        settings["lr_decay"] = False
    return kind(**{k: v for k, v in settings.items() if v is not dataclasses.MISSING})
