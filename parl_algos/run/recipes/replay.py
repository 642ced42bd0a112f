"""What the recipes of off-policy algorithms share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, cast

from parl_algos._base.checks import LONGEST_EPISODE, MOST_REPEATS
from parl_algos._base.messages import option
from parl_algos.errors import InputError
from parl_algos.run.recipes.base import (
    RAW_UNITS,
    Recipe,
    agent_options,
    input_options,
    setting,
    unused,
)
from parl_algos.run.recipes.data import (
    WITH_DATASET,
    check_has_masks,
    path_or_rows,
    rows_for,
    space_as_text,
)
from parl_algos.run.recipes.needs import HAS_LSTM, SHAPES_LSTM, Setup, part_of
from parl_algos.run.recipes.rollout import MASKS_HELP, RECURRENT_HELP
from parl_algos.run.recipes.values import (
    LEARNING_RATES,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    choice,
    count,
    number,
    optional,
    size,
)

if TYPE_CHECKING:
    from collections.abc import Callable

    from gymnasium import Space
    from gymnasium.vector import VectorEnv
    from numpy.random import Generator
    from paddle.nn import Layer

    from parl_algos.agents import Exploration, Noise, PolicyAgent, ReplayAgent
    from parl_algos.algorithms import OffPolicyAlgorithm, ReplayAlgorithm
    from parl_algos.collect import Feed

_MOST_UPDATES_AT_ONCE = 8
_LEAST_ROWS_OF_A_COPY = 256


def _stepping_run(name: str, setup: Setup) -> str | None:
    """Need a run that steps its environment."""
    if setup.asked.get("dataset") is None or setup.asked[name] == 1:
        return None
    return (
        f"does not apply to {option('dataset')}, where each step is one update. Leave it out, and "
        f"give the number of updates as {option('steps')}."
    )


def _own_steps(name: str, setup: Setup) -> str | None:
    """Need rows that the network itself has played, as they were."""
    for other in ("dataset", "her_goals"):
        if setup.asked.get(other):
            return (
                f"replays the states that its LSTM had, and the rows of {option(other)} have none. "
                "Leave one of the two out."
            )
    return None


def _sequences(name: str, setup: Setup) -> str | None:
    """Need a recurrent network, and room for a sequence in its batch."""
    if setup.agent is None:
        return None
    if not setup.agent.state_size and "recurrent" not in setup.asked:
        return f"is for a recurrent network. Add {option('recurrent', True)}, or leave it out."
    batch_size = vars(setup.recipe)["batch_size"]
    if name == "sequence_length" and setup.asked[name] > batch_size:
        return f"would be cut to {option('batch_size', batch_size)}. Lower it, or raise that."
    return None


def _unclipped_rewards(name: str, setup: Setup) -> str | None:
    """Need the rewards as the task paid them."""
    if not (setup.asked[name] and setup.asked.get("clip_rewards")):
        return None
    return (
        f"cannot relabel a reward of which {option('clip_rewards')} has kept only the sign. Leave "
        "one of the two out."
    )


@dataclass(frozen=True, kw_only=True)
class ReplayRecipe(Recipe):
    """The settings of any algorithm that learns from a replay memory.

    A subclass defines :meth:`build_model`, :meth:`build_algorithm` and, usually,
    :meth:`build_exploration`. With ``recurrent``, that model becomes the heads of a
    :class:`~parl_algos.models.RecurrentNetwork`.
    """

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {
            "steps": 20_000,
            "hidden_sizes": (256, 256),
            "checkpoint_every": 5000,
            "eval_every": 5000,
        },
        "mujoco": {
            "steps": 1_000_000,
            "warmup_steps": 10_000,
            "checkpoint_every": 25_000,
            "eval_every": 10_000,
        },
        "benchmark": RAW_UNITS,
        "hindsight": {"steps": 50_000},
        "dataset": {"normalize_obs": True, "checkpoint_every": 25_000},
        "no_env": {"held_out": 0.1},
        "demos": {"uniform_warmup": False, "warmup_steps": 250},
        "init_from": {"uniform_warmup": False},
    }

    batch_size: int = setting(256, "Rows in one update.", count(), search=(64, 128, 256))
    warmup_steps: int = setting(
        1000, "Steps before learning starts; by default at most a fifth of all."
    )
    uniform_warmup: bool = setting(True, "Act uniformly in the warm-up, and not by the policy.")
    updates_per_step: float = setting(
        1.0,
        "Updates for each step after the warm-up.",
        number(0, MOST_REPEATS, above=True),
        needs=_stepping_run,
    )
    max_policy_lag: int | None = setting(
        None,
        "With collectors: the most updates that their weights may lack; by default 256.",
        optional(count(), "auto"),
    )
    memory_size: int = setting(1_000_000, "Rows in the replay memory.", count())
    tau: float = setting(0.005, "How far each target update moves.", number(0, 1, above=True))
    n_step: int = setting(
        1,
        "Rewards that a target sums before it bootstraps.",
        size(LONGEST_EPISODE),
        search=(1, 3, 5),
    )
    priority_exponent: float = setting(0.0, "Above 0, sample by TD error to this power.", SHARE)
    importance_exponent: float = setting(
        0.4,
        "The priorities' correction; it rises to 1.",
        SHARE,
        needs=part_of("prioritised replay", "priority_exponent", 0.6),
    )
    her_goals: int = setting(
        0, "Hindsight goals for each real one; 0 is off.", needs=_unclipped_rewards
    )
    dataset: str | None = setting(
        None, "Learn from this data set, not the environment. A step is one update.", path_or_rows
    )
    action_space: str | None = setting(
        None,
        "With a data set and no environment: such as Box(0,100); by default the data's.",
        space_as_text,
        needs=WITH_DATASET,
    )
    held_out: float = setting(
        0.0,
        "The share of a data set's episodes that is not learned, but tested on.",
        number(0, 0.5),
        needs=WITH_DATASET,
    )
    strict_rows: bool = setting(
        True, "Refuse a data set, or hindsight, whose rows seem false; without it they are used."
    )
    action_masks: bool = setting(True, MASKS_HELP)
    recurrent: bool = setting(False, RECURRENT_HELP, needs=(_own_steps, *HAS_LSTM))
    lstm_size: int = setting(64, "The width of that LSTM.", count(), needs=SHAPES_LSTM)
    sequence_length: int = setting(
        16, "With an LSTM: steps that gradients flow back.", size(LONGEST_EPISODE), needs=_sequences
    )
    burn_in: int = setting(
        8,
        "With an LSTM: earlier steps that refresh its stored state.",
        count(0, LONGEST_EPISODE),
        needs=_sequences,
    )

    def build_algorithm(self, model: Layer, rng: Generator) -> ReplayAlgorithm:
        """Return the :class:`~parl_algos.algorithms.ReplayAlgorithm` on ``model``."""
        raise NotImplementedError(f"{type(self).__name__} does not define build_algorithm")

    def build_exploration(self) -> Exploration | None:
        """Return the :class:`~parl_algos.agents.Exploration`, or None to sample from the policy."""
        return None

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Refuse actions that are neither all discrete nor one bounded ``Box``."""
        from parl_algos.agents import ReplayAgent

        name = algorithm_name(self)
        ReplayAgent.check_action_space(action_space, name, several_agents=self._for_teams)

    def build_agent(
        self, model: Layer, observation_space: Space, action_space: Space, rng: Generator
    ) -> PolicyAgent:
        """Return a :class:`~parl_algos.agents.ReplayAgent`, as yet without a memory."""
        from parl_algos.agents import ReplayAgent

        return ReplayAgent(
            self._build_algorithm(model, action_space, rng),
            observation_space,
            action_space,
            exploration=self.build_exploration(),
            batch_size=self.batch_size,
            warmup_steps=self.warmup_steps,
            uniform_warmup=self.uniform_warmup,
            updates_per_step=self.updates_per_step,
            n_step=self.n_step,
            importance_exponent=self.importance_exponent,
            sequence_length=self.sequence_length,
            burn_in=self.burn_in,
            action_masks=self.action_masks,
            **agent_options(self, rng),
        )

    def _build_algorithm(
        self, model: Layer, action_space: Space, rng: Generator
    ) -> ReplayAlgorithm:
        return self.build_algorithm(model, rng)

    def _build_network(
        self, observation_space: Space, action_space: Space, rng: Generator
    ) -> Layer:
        from parl_algos.models.recurrent import FOR_CRITIC, RecurrentNetwork

        if not self.recurrent or self._for_teams:
            return self.build_model(observation_space, action_space, rng)
        of_heads = replace(
            self, encoder=None, critic_only=(FOR_CRITIC,) if self.critic_only else ()
        )
        return RecurrentNetwork(
            observation_space,
            lambda features: of_heads.build_model(features, action_space, rng),
            self.lstm_size,
            center_frames=vars(self).get("center_frames", False),
            **input_options(self, observation_space),
            seed=rng,
        )

    @classmethod
    def _follow_copies(
        cls, defaults: dict[str, Any], copies: int, given: Mapping[str, Any]
    ) -> float:
        """Spread the usual number of updates over enough steps for each copy to play episodes."""
        if given.get("dataset") is not None:
            return 1.0
        usual_rate = defaults["updates_per_step"]
        defaults["updates_per_step"] = min(usual_rate, _MOST_UPDATES_AT_ONCE / copies)
        growth = max(usual_rate / given.get("updates_per_step", defaults["updates_per_step"]), 1.0)
        defaults["warmup_steps"] = round(defaults["warmup_steps"] * growth)
        defaults["memory_size"] = max(defaults["memory_size"], _LEAST_ROWS_OF_A_COPY * copies)
        return growth

    @classmethod
    def _settle(cls, settings: dict[str, Any], given: Mapping[str, Any]) -> None:
        super()._settle(settings, given)
        if "warmup_steps" not in given:
            settings["warmup_steps"] = min(settings["warmup_steps"], settings["steps"] // 5)

    def build_feed(
        self,
        agent: PolicyAgent,
        env: VectorEnv | None,
        rng: Generator,
        collector: Callable[..., Feed] | None = None,
    ) -> Feed:
        """Give the agent its memory, and return a collector or an offline feed.

        ``env`` is None in a run that has only a data set.
        """
        from parl_algos.agents import ReplayAgent
        from parl_algos.env.vector import spare_copy
        from parl_algos.memory import Hindsight

        learner = cast(ReplayAgent, agent)
        if self.her_goals and env is not None:
            learner.hindsight = Hindsight(spare_copy(env), self.her_goals, strict=self.strict_rows)
        options = {"seed": int(rng.integers(2**63)), "priority_exponent": self.priority_exponent}
        if self.dataset is None:
            if self.memory_size < self.num_envs:
                raise InputError(
                    f"memory_size must be at least num_envs ({self.num_envs}), "
                    f"got {self.memory_size}"
                )
            learner.create_memory(self.memory_size, num_writers=self.num_envs, **options)
            return super().build_feed(agent, cast("VectorEnv", env), rng, collector)
        return self._offline_feed(learner, env, self.dataset, options)

    def _offline_feed(
        self,
        agent: ReplayAgent,
        env: VectorEnv | None,
        dataset: str,
        memory_options: Mapping[str, Any],
    ) -> Feed:
        """Fill the agent's memory with the data set."""
        from parl_algos.agents.recorded import in_policy_units
        from parl_algos.collect import OfflineFeed
        from parl_algos.data.dataset import checksum_of, former_checksum_of
        from parl_algos.data.logs import hold_out

        rows = rows_for(agent, env, "dataset", dataset, strict=self.strict_rows)
        learned, held_out = hold_out(rows, self.held_out)
        agent.create_memory(len(learned.reward), **memory_options)
        agent.observe_dataset(learned, strict_rows=self.strict_rows)
        if held_out is not None:
            head = agent.as_actor().head
            held_out = in_policy_units(
                held_out, head, uses_masks=agent.action_masks, strict=self.strict_rows
            )
        if self.strict_rows and env is not None:
            check_has_masks(agent, env, rows, dataset)
        return OfflineFeed(agent, checksum_of(rows), former_checksum_of(rows), held_out=held_out)


def algorithm_name(recipe: Recipe) -> str:
    """Return what errors call the recipe's algorithm."""
    return type(recipe).__name__.removesuffix("Recipe") or "this algorithm"


@dataclass(frozen=True, kw_only=True)
class WithoutLSTM:
    """Goes first among the bases of a replay recipe that cannot be given a memory."""

    recurrent: bool = unused(False, "takes no LSTM")
    lstm_size: int = unused(64, "takes no LSTM", acts_as_value=False)
    sequence_length: int = unused(16, "takes no LSTM", acts_as_value=False)
    burn_in: int = unused(8, "takes no LSTM", acts_as_value=False)


@dataclass(frozen=True, kw_only=True)
class OffPolicyRecipe(ReplayRecipe):
    """The settings of a continuous actor-critic that learns from a replay memory.

    A subclass defines :meth:`build_algorithm`, and :meth:`build_exploration` unless the algorithm
    explores by its own ``sample``.
    """

    model_options: ClassVar[Mapping[str, Any]] = {}
    """Keyword arguments of the built-in :class:`~parl_algos.models.ActorQCritic`."""

    action_masks: bool = unused(True, "has no discrete actions", acts_as_value=False)
    actor_lr: float = setting(1e-3, "The actor's learning rate.", POSITIVE, search=LEARNING_RATES)
    critic_lr: float = setting(1e-3, "The critic's learning rate.", POSITIVE, search=LEARNING_RATES)

    def build_algorithm(self, model: Layer, rng: Generator) -> OffPolicyAlgorithm:
        """Return the :class:`~parl_algos.algorithms.OffPolicyAlgorithm` on ``model``."""
        raise NotImplementedError(f"{type(self).__name__} does not define build_algorithm")

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Refuse actions that are not a bounded ``Box``."""
        from parl_algos.ops.heads import check_bounded_box

        check_bounded_box(action_space, algorithm_name(self))

    def build_model(self, observation_space: Space, action_space: Space, rng: Generator) -> Layer:
        """Return an :class:`~parl_algos.models.ActorQCritic`."""
        from parl_algos.models import ActorQCritic

        sizes: dict[str, Any] = (
            {} if self.hidden_sizes is None else {"hidden_sizes": self.hidden_sizes}
        )
        options = {
            "any_image_layout": self.any_image_layout,
            **input_options(self, observation_space),
        }
        options |= self._model_options()
        return ActorQCritic(observation_space, action_space, **sizes, **options, seed=rng)

    def _model_options(self) -> Mapping[str, Any]:
        return self.model_options


@dataclass(frozen=True, kw_only=True)
class DeterministicRecipe(OffPolicyRecipe):
    """The exploration noise of a deterministic actor."""

    noise: str = setting(
        "gaussian",
        "Exploration noise: gaussian or ou.",
        choice("gaussian", "ou"),
        search=("gaussian", "ou"),
    )
    noise_sigma: float = setting(
        0.1,
        "Its scale, where actions span [-1, 1].",
        NOT_NEGATIVE,
        search={"low": 0.05, "high": 1.0, "log": True},
    )
    noise_theta: float = setting(
        0.15,
        "How quickly ou noise returns to zero.",
        SHARE,
        needs=part_of("Ornstein-Uhlenbeck noise", "noise", "ou"),
    )
    noise_epsilon: float = setting(1.0, "The chance that an action gets its noise.", NOT_NEGATIVE)

    def build_exploration(self) -> Noise:
        """Return the noise that the settings describe."""
        from parl_algos.agents import GatedNoise, GaussianNoise, OrnsteinUhlenbeckNoise

        ou = OrnsteinUhlenbeckNoise(self.noise_sigma, self.noise_theta)
        noise = ou if self.noise == "ou" else GaussianNoise(self.noise_sigma)
        return noise if self.noise_epsilon >= 1 else GatedNoise(noise, self.noise_epsilon)


@dataclass(frozen=True, kw_only=True)
class TanhActorRecipe(DeterministicRecipe):
    """What DDPG and TD3 share: an actor that can get stuck at a bound, where tanh is flat."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **DeterministicRecipe.defaults,
        "any": {**DeterministicRecipe.defaults["any"], "saturation_penalty": 0.1},
        "benchmark": {**RAW_UNITS, "saturation_penalty": 0.0},
    }

    saturation_penalty: float = setting(
        0.0, "The weight of a loss that keeps the actor from sticking at a bound.", NOT_NEGATIVE
    )
