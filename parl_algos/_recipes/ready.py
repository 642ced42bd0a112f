"""One recipe for each algorithm. Methods import what they build, so that --help needs no Paddle."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from parl_algos._recipes.base import Recipe, register_recipe, setting
from parl_algos._recipes.values import choice, count, number, optional, text
from parl_algos.errors import InputError

_POSITIVE, _NOT_NEGATIVE, _SHARE = number(0, above=True), number(0), number(0, 1)


def _agent_options(recipe: Recipe, rng: Any) -> dict[str, Any]:
    return {
        "normalize_obs": recipe.normalize_obs,
        "normalize_reward": recipe.normalize_reward,
        "seed": rng,
    }


@dataclass(frozen=True, kw_only=True)
class _OnPolicyRecipe(Recipe):
    recurrent: bool = setting(False, "Give the ready network an LSTM.")
    lstm_size: int = setting(64, "The width of that LSTM.", count())
    center_frames: bool = setting(False, "Let the ready CNN subtract the game's background.")

    def build_model(self, observation_space: Any, action_space: Any, rng: Any) -> Any:
        from parl_algos.models import ActorCritic, RecurrentActorCritic

        layout = observation_space, action_space, self.hidden_sizes
        options = {"center_frames": self.center_frames, "seed": rng}
        if self.recurrent:
            return RecurrentActorCritic(*layout, self.lstm_size, **options)
        return ActorCritic(*layout, **options)


@register_recipe("a2c")
@dataclass(frozen=True, kw_only=True)
class A2CRecipe(_OnPolicyRecipe):
    """Advantage actor-critic, for discrete or continuous actions."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {"steps": 300_000, "num_envs": 8},
        "continuous": {
            "steps": 1_000_000,
            "rollout_steps": 8,
            "gae_lambda": 0.9,
            "normalize_obs": True,
            "normalize_reward": True,
            "checkpoint_every": 100_000,
            "eval_every": 100_000,
        },
        "atari": {
            "steps": 10_000_000,
            "num_envs": 16,
            "center_frames": True,
            "lr_decay": False,
            "adam_epsilon": 3e-3,
            "entropy_coeff": -0.01,
            "clip_rewards": True,
            "life_ends_return": True,
            "checkpoint_every": 100_000,
            "eval_every": 500_000,
        },
        "recurrent": {"rollout_steps": 16},
    }

    rollout_steps: int = setting(5, "Steps of each copy in one update.", count())
    lr: float = setting(7e-4, "Adam's learning rate.", _POSITIVE)
    lr_decay: bool = setting(True, "Let the learning rate fall linearly to 0.")
    adam_epsilon: float = setting(
        1e-3, "Adam's epsilon, for losses summed over the batch.", _POSITIVE
    )
    max_grad_norm: float = setting(40.0, "Clip gradients to this global norm.", _POSITIVE)
    gae_lambda: float = setting(1.0, "The decay of the advantage's trace.", _SHARE)
    vf_loss_coeff: float = setting(0.5, "The weight of the value loss.", _NOT_NEGATIVE)
    entropy_coeff: float = setting(0.0, "The entropy's weight in the loss: negative rewards it.")
    normalize_advantages: bool = setting(False, "Standardise each rollout's advantages.")

    def build_agent(self, model: Any, observation_space: Any, action_space: Any, rng: Any) -> Any:
        from parl_algos.agents import OnPolicyAgent
        from parl_algos.algorithms import A2C

        return OnPolicyAgent(
            A2C(
                model,
                self.vf_loss_coeff,
                max_grad_norm=self.max_grad_norm,
                adam_epsilon=self.adam_epsilon,
            ),
            observation_space,
            action_space,
            rollout_steps=self.rollout_steps,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            lr=self.lr,
            lr_decay=self.lr_decay,
            entropy_coeff=self.entropy_coeff,
            normalize_advantages=self.normalize_advantages,
            **_agent_options(self, rng),
        )


@register_recipe("reinforce")
@dataclass(frozen=True, kw_only=True)
class ReinforceRecipe(_OnPolicyRecipe):
    """REINFORCE, for discrete or continuous actions."""

    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "any": {"steps": 200_000, "num_envs": 4},
        "continuous": {"normalize_obs": True},
    }

    lr: float = setting(2e-3, "Adam's learning rate.", _POSITIVE)
    episodes_per_update: int = setting(4, "Finished episodes in one update.", count())
    baseline: bool = setting(False, "Subtract a learned value from the returns.")
    normalize_returns: bool = setting(True, "Standardise each batch's returns, less any baseline.")

    def build_agent(self, model: Any, observation_space: Any, action_space: Any, rng: Any) -> Any:
        from parl_algos.agents import ReinforceAgent
        from parl_algos.algorithms import PolicyGradient

        return ReinforceAgent(
            PolicyGradient(model, self.lr),
            observation_space,
            action_space,
            gamma=self.gamma,
            episodes_per_update=self.episodes_per_update,
            baseline=self.baseline,
            normalize_returns=self.normalize_returns,
            **_agent_options(self, rng),
        )


@dataclass(frozen=True, kw_only=True)
class OffPolicyRecipe(Recipe):
    """The settings of an algorithm that learns from a replay memory.

    A subclass defines :meth:`build_algorithm`, and :meth:`build_noise` unless the algorithm
    explores by its own ``sample``.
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
        "dataset": {"normalize_obs": True, "checkpoint_every": 25_000},
    }
    model_options: ClassVar[Mapping[str, Any]] = {}
    """Keyword arguments of the ready :class:`~parl_algos.models.ActorQCritic`."""

    batch_size: int = setting(256, "Rows in one update.", count())
    warmup_steps: int = setting(1000, "Steps with uniform actions before learning starts.")
    updates_per_step: float = setting(1.0, "Updates for each step after the warm-up.", _POSITIVE)
    max_policy_lag: int | None = setting(
        None,
        "With collectors: the most updates that their weights may lack; by default 256.",
        optional(count(), "auto"),
    )
    memory_size: int = setting(1_000_000, "Rows in the replay memory.", count())
    actor_lr: float = setting(1e-3, "The actor's learning rate.", _POSITIVE)
    critic_lr: float = setting(1e-3, "The critic's learning rate.", _POSITIVE)
    tau: float = setting(0.005, "How far each target update moves.", number(0, 1, above=True))
    n_step: int = setting(1, "Rewards that a target sums before it bootstraps.", count())
    priority_exponent: float = setting(0.0, "Above 0, sample by TD error to this power.", _SHARE)
    importance_exponent: float = setting(0.4, "The priorities' correction; it rises to 1.", _SHARE)
    dataset: str | None = setting(
        None, "Learn from this data set, not the environment. A step is one update.", optional(text)
    )

    def build_algorithm(self, model: Any, rng: Any) -> Any:
        """Return the :class:`~parl_algos.algorithms.OffPolicyAlgorithm` on ``model``."""
        raise NotImplementedError

    def build_noise(self) -> Any:
        """Return the exploration :class:`~parl_algos.agents.Noise`, or None."""
        return None

    def check_spaces(self, observation_space: Any, action_space: Any) -> None:
        """Refuse actions that are not a bounded ``Box``."""
        from parl_algos.agents import OffPolicyAgent

        OffPolicyAgent.check_action_space(action_space, type(self).__name__.removesuffix("Recipe"))

    def build_model(self, observation_space: Any, action_space: Any, rng: Any) -> Any:
        """Return an :class:`~parl_algos.models.ActorQCritic`."""
        from parl_algos.models import ActorQCritic

        sizes: dict[str, Any] = (
            {} if self.hidden_sizes is None else {"hidden_sizes": self.hidden_sizes}
        )
        return ActorQCritic(
            observation_space, action_space, **sizes, **self.model_options, seed=rng
        )

    def build_agent(self, model: Any, observation_space: Any, action_space: Any, rng: Any) -> Any:
        """Return an :class:`~parl_algos.agents.OffPolicyAgent`, as yet without a memory."""
        from parl_algos.agents import OffPolicyAgent

        return OffPolicyAgent(
            self.build_algorithm(model, rng),
            observation_space,
            action_space,
            noise=self.build_noise(),
            batch_size=self.batch_size,
            warmup_steps=self.warmup_steps,
            updates_per_step=self.updates_per_step,
            n_step=self.n_step,
            importance_exponent=self.importance_exponent,
            **_agent_options(self, rng),
        )

    def build_feed(self, agent: Any, env: Any, rng: Any, collector: Any = None) -> Any:
        """Give the agent its memory, and return a collector or an offline feed."""
        from parl_algos._recipes.dataset_check import check_fits
        from parl_algos.collect import OfflineFeed
        from parl_algos.data import load_dataset, spec_from_space

        options = {"seed": int(rng.integers(2**63)), "priority_exponent": self.priority_exponent}
        if self.dataset is None:
            if self.memory_size < self.num_envs:
                raise InputError(
                    f"memory_size must be at least num_envs ({self.num_envs}), "
                    f"got {self.memory_size}"
                )
            agent.create_memory(self.memory_size, num_writers=self.num_envs, **options)
            return super().build_feed(agent, env, rng, collector)
        rows = load_dataset(self.dataset)
        specs = spec_from_space(agent.observation_space), spec_from_space(agent.action_space)
        rows = check_fits(rows, *specs, self.dataset)
        agent.create_memory(len(rows.reward), **options)
        agent.observe_dataset(rows)
        return OfflineFeed(agent)


@dataclass(frozen=True, kw_only=True)
class _DeterministicRecipe(OffPolicyRecipe):
    noise: str = setting("gaussian", "Exploration noise: gaussian or ou.", choice("gaussian", "ou"))
    noise_sigma: float = setting(0.1, "Its scale, where actions span [-1, 1].", _NOT_NEGATIVE)
    noise_theta: float = setting(0.15, "How quickly ou noise returns to zero.", _SHARE)
    noise_epsilon: float = setting(1.0, "The chance that an action gets its noise.", _NOT_NEGATIVE)

    def build_noise(self) -> Any:
        from parl_algos.agents import GatedNoise, GaussianNoise, OrnsteinUhlenbeckNoise

        ou = OrnsteinUhlenbeckNoise(self.noise_sigma, self.noise_theta)
        noise = ou if self.noise == "ou" else GaussianNoise(self.noise_sigma)
        return noise if self.noise_epsilon >= 1 else GatedNoise(noise, self.noise_epsilon)


@register_recipe("ddpg")
@dataclass(frozen=True, kw_only=True)
class DDPGRecipe(_DeterministicRecipe):
    """Deep deterministic policy gradient, for bounded continuous actions."""

    model_options: ClassVar[Mapping[str, Any]] = {"critics": 1}

    def build_algorithm(self, model: Any, rng: Any) -> Any:
        from parl_algos.algorithms import DDPG

        return DDPG(model, self.gamma, self.tau, self.actor_lr, self.critic_lr)


@register_recipe("td3")
@dataclass(frozen=True, kw_only=True)
class TD3Recipe(_DeterministicRecipe):
    """Twin delayed DDPG, for bounded continuous actions; with a data set, TD3+BC."""

    policy_noise: float = setting(0.2, "The noise on the target's action.", _NOT_NEGATIVE)
    noise_clip: float = setting(0.5, "That noise is clipped to this size.", _NOT_NEGATIVE)
    policy_freq: int = setting(2, "Critic updates for each actor update.", count())
    bc_alpha: float = setting(
        2.5, "With a data set: the critic's weight against cloning.", _NOT_NEGATIVE
    )

    def build_algorithm(self, model: Any, rng: Any) -> Any:
        from parl_algos.algorithms import TD3

        return TD3(
            *(model, self.gamma, self.tau, self.actor_lr, self.critic_lr),
            *(self.policy_noise, self.noise_clip, self.policy_freq),
            bc_alpha=self.bc_alpha if self.dataset else None,
            seed=int(rng.integers(2**63)),
        )


@register_recipe("sac")
@dataclass(frozen=True, kw_only=True)
class SACRecipe(OffPolicyRecipe):
    """Soft actor-critic, for bounded continuous actions."""

    model_options: ClassVar[Mapping[str, Any]] = {"stochastic": True}

    alpha: float | None = setting(
        None, "A fixed temperature; unset or auto learns it.", optional(_NOT_NEGATIVE, "auto")
    )

    def build_algorithm(self, model: Any, rng: Any) -> Any:
        from parl_algos.algorithms import SAC

        alpha: float | str = "auto" if self.alpha is None else self.alpha
        seed = int(rng.integers(2**63))
        return SAC(model, self.gamma, self.tau, alpha, self.actor_lr, self.critic_lr, seed=seed)
