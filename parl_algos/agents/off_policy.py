"""The agent that learns from a replay memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import pack
from parl_algos._envs.scaling import ActionScaler
from parl_algos.agents.exploration import Noise
from parl_algos.agents.policy import PolicyAgent
from parl_algos.data import ArraySpec, Experience, as_experience
from parl_algos.errors import InputError, InputTypeError
from parl_algos.memory import ReplayMemory


class OffPolicyAgent(PolicyAgent):
    """Drives DDPG, TD3, SAC or any other :class:`~parl_algos.algorithms.OffPolicyAlgorithm`.

    Its memory holds raw observations and rewards, and actions in [-1, 1].

    Args:
        noise: Added to the policy's action when exploring. Without it, the algorithm's own
            ``sample`` explores.
        batch_size: The rows of one update.
        warmup_steps: For so many steps, over all copies, actions are uniform and nothing learns.
        updates_per_step: Updates for each later step; it may be a fraction.
        n_step: The rewards that a target sums before it bootstraps.
        importance_exponent: With priorities, the correction's exponent at the run's start. It
            rises linearly to 1.
        **options: Those of :class:`PolicyAgent`, as are the first three arguments.

    Attributes:
        steps: The environment steps observed.

    Raises:
        InputError: The actions are not a bounded ``Box``, or a number is out of range.
    """

    def __init__(
        self,
        algorithm: Any,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        noise: Noise | None = None,
        batch_size: int = 256,
        warmup_steps: int = 1000,
        updates_per_step: float = 1.0,
        n_step: int = 1,
        importance_exponent: float = 0.4,
        **options: Any,
    ) -> None:
        self.check_action_space(action_space, type(algorithm).__name__)
        super().__init__(
            algorithm, observation_space, action_space, gamma=algorithm.gamma, **options
        )
        self._noise = noise
        self._batch_size = check_count("batch_size", batch_size)
        self._warmup_steps = check_count("warmup_steps", warmup_steps, 0)
        self._updates_per_step = check_number("updates_per_step", updates_per_step, 0, above=True)
        self._n_step = check_count("n_step", n_step)
        self._importance = check_number("importance_exponent", importance_exponent, 0, 1)
        self.steps = self._updates = 0

    @staticmethod
    def check_action_space(space: spaces.Space, algorithm: str) -> None:
        """Raise an ``InputError``, naming ``algorithm``, unless ``space`` is a bounded Box."""
        if not (isinstance(space, spaces.Box) and ActionScaler(space).bounded):
            raise InputError(
                f"{algorithm} needs continuous actions with finite bounds, but the action space is "
                f"{space}. Use a2c, which takes Discrete and unbounded actions."
            )

    def create_memory(self, max_size: int, **options: Any) -> ReplayMemory:
        """Give the agent a :class:`~parl_algos.memory.ReplayMemory` that fits its spaces.

        ``options`` are the memory's; ``num_writers`` is the number of environment copies.
        """
        observations = self._observations
        specs = [ArraySpec(part.shape, part.dtype) for part in observations.parts]
        self.memory = ReplayMemory(
            max_size, pack(observations.structure, specs), self._action_size, **options
        )
        return self.memory

    def act(self, obs: Any) -> np.ndarray:
        """Return training actions ``[N, D]`` in [-1, 1]: uniform ones during the warm-up."""
        if self.steps >= self._warmup_steps:
            return super().act(obs)
        shape = (self._observations.count(obs), self._action_size)
        return self.rng.uniform(-1, 1, shape).astype(np.float32)

    def observe(self, step: Experience, first_copy: int = 0) -> None:
        """Append one step of the copies from ``first_copy`` on to the memory, a lane for each."""
        self._memory().append_step(step, first_copy)
        self._observations.measure(step.obs)
        if self._rewards:
            self._rewards.update(step.reward, step.last, first_copy)
        self._reset_noise(step.last, first_copy)
        self.steps += len(step.reward)

    def observe_dataset(self, rows: Experience) -> None:
        """Store consecutive rows ``[N, ...]``, whose actions are in the environment's units.

        Raises:
            InputError: The rows do not fit the spaces.
        """
        actions = np.reshape(rows.action, (len(rows.reward), *self.action_space.shape))
        actions = ActionScaler(self.action_space).from_env(actions).clip(-1, 1)
        self._memory().extend(rows._replace(action=actions.reshape(len(actions), -1)))
        self._observations.measure(rows.obs)
        if self._rewards:
            for i in range(len(actions)):
                self._rewards.update(rows.reward[i : i + 1], rows.last[i : i + 1])

    def update(self, progress: float = 0.0) -> dict[str, float]:
        """Make the updates that the steps observed have earned, and return the latest losses."""
        losses: dict[str, float] = {}
        while self._updates + 1 <= (self.steps - self._warmup_steps) * self._updates_per_step:
            losses.update(self.replay(progress))
            self._updates += 1
        return losses

    def replay(self, progress: float = 0.0) -> dict[str, float]:
        """Make one update from a sample of the memory, and return its losses by name."""
        memory, exponent = self._memory(), self._importance + (1 - self._importance) * progress
        batch = memory.sample(
            self._batch_size, self._n_step, self.alg.gamma, importance_exponent=exponent
        )
        losses, td_error = self._update(batch)
        if batch.extras:
            memory.update_priorities(batch.extras["index"], td_error.numpy())
        return losses

    def learn(self, *batch: Any) -> dict[str, float]:
        """Make one update from a batch with actions in [-1, 1], and return its losses by name.

        The batch is an ``Experience`` or a ``Transition`` of ``[B, ...]``, a ``Trajectory`` of
        ``[B, T, ...]``, or the five arrays ``obs, action, reward, next_obs, terminal``.

        Raises:
            InputTypeError: It is none of those.
            InputError: A shape does not fit.
        """
        if len(batch) == 5:
            obs, action, reward, next_obs, terminal = batch
            discount = 1 - np.asarray(terminal, np.float32)
            rows = Experience(obs, action, reward, discount, next_obs, discount == 0)
        elif len(batch) == 1:
            rows = as_experience(batch[0])
        else:
            raise InputTypeError(
                f"learn takes one batch or five arrays, got {len(batch)} arguments"
            )
        obs, next_obs = (self._observations.as_batch(x)[0] for x in (rows.obs, rows.next_obs))
        shape, action = (self._observations.count(obs), self._action_size), np.asarray(rows.action)
        if action.shape[:1] != shape[:1] or action.size != shape[0] * shape[1]:
            raise InputError(f"action must have shape {shape}, got {action.shape}")
        return self._update(
            rows._replace(obs=obs, action=action.reshape(shape), next_obs=next_obs)
        )[0]

    def restart(self) -> None:
        """Reset the noise of every copy."""
        super().restart()
        if self._noise:
            self._noise.reset()

    def state_dict(self) -> dict[str, Any]:
        """Return all that acting and learning depend on, except the memory."""
        noise = self._noise.state_dict() if self._noise else {}
        return {
            **super().state_dict(),
            "noise": noise,
            "steps": self.steps,
            "updates": self._updates,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        super().load_state_dict(state)
        if self._noise:
            self._noise.load_state_dict(state["noise"])
        self.steps, self._updates = state["steps"], state["updates"]

    def _acting_state(self) -> dict[str, Any]:
        """Return what a copy of this agent in another process needs to act as this one does."""
        return {"weights": self.get_weights(), "observations": self._observations.state_dict()}

    def _follow(self, state: Mapping[str, Any]) -> None:
        self.set_weights(state["weights"])
        self._observations.load_state_dict(state["observations"])

    def _exploration_state(self) -> dict[str, Any]:
        """Return what such a copy has of its own."""
        noise = self._noise.state_dict() if self._noise else {}
        return {"noise": noise, "rng": self.rng.bit_generator.state}

    def _load_exploration_state(self, state: Mapping[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        if self._noise:
            self._noise.load_state_dict(state["noise"])

    def _reset_noise(self, last: np.ndarray, first_copy: int = 0) -> None:
        if self._noise and last.any():
            self._noise.reset(first_copy + np.flatnonzero(last))

    def _memory(self) -> Any:
        if self.memory is None:
            raise InputError("this agent has no replay memory; call create_memory(max_size) first")
        return self.memory

    def _update(self, batch: Experience) -> tuple[dict[str, float], Any]:
        weights = batch.extras.get("weight") if batch.extras else None
        tensors = Experience(
            self._tensors(batch.obs),
            self._tensor(batch.action),
            self._tensor(self._rewards(batch.reward) if self._rewards else batch.reward),
            self._tensor(batch.discount),
            self._tensors(batch.next_obs),
            self._tensor(batch.last, np.bool_),
        )
        losses, td_error = self.alg.update(
            tensors, None if weights is None else self._tensor(weights)
        )
        return {name: loss.item() for name, loss in losses.items()}, td_error

    def _explore(self, obs: Any, rng: np.random.Generator) -> np.ndarray:
        if self._noise is None:
            return self._check_width(self.alg.sample(obs, rng)[0].numpy())
        action = self._check_width(self.alg.predict(obs).numpy())
        return (action + self._noise.draw(action.shape, rng)).clip(-1, 1)
