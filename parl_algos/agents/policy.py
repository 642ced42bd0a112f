"""What the ready agents share: spaces, normalisation, a generator, and acting."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._envs.scaling import ActionScaler
from parl_algos._paddle.device import place_of
from parl_algos._paddle.private_api import to_tensor
from parl_algos.agents._normalize import RewardScaler
from parl_algos.agents._observations import Observations
from parl_algos.core import Agent
from parl_algos.data import Experience
from parl_algos.errors import InputError


class PolicyAgent(Agent):
    """An agent that knows its environment's spaces; what ``train`` and ``load`` return.

    :meth:`predict` and :meth:`sample` speak the environment's units. A collector trains the agent
    by calling :meth:`act`, :meth:`to_env` and :meth:`observe` for :attr:`rollout_steps` steps,
    and then :meth:`update`.

    Args:
        algorithm: Its ``model`` gets float32 observations, and int64 for discrete ones, in the
            tuple or dict that the space has.
        observation_space: One copy's observation space.
        action_space: ``Discrete`` or a ``Box``. The policy's [-1, 1] maps to finite bounds.
        normalize_obs: Whether to standardise float observations by running statistics.
        normalize_reward: Whether to divide rewards by the deviation of the discounted return.
        gamma: The discount of that return.
        seed: Anything that ``numpy.random.default_rng`` takes.

    Attributes:
        rng: The generator of all exploration.
        run_dir: The run's folder, if ``train`` or ``load`` made this agent.

    Raises:
        InputError: A space is of another kind.
    """

    rollout_steps = 1
    """How many steps each environment copy takes between calls of :meth:`update`."""
    state_size = 0
    """The width of a recurrent policy's state, and 0 for any other policy."""
    memory: Any = None
    """The replay memory, if the agent has one. Checkpoints hold it; :meth:`save` does not."""

    def __init__(
        self,
        algorithm: Any,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        normalize_obs: bool = False,
        normalize_reward: bool = False,
        gamma: float = 0.99,
        seed: Any = None,
    ) -> None:
        super().__init__(algorithm)
        if not isinstance(action_space, spaces.Discrete | spaces.Box):
            raise InputError(
                f"action_space must be Discrete or a Box, got {action_space}; "
                "wrap the environment so that it takes one of those"
            )
        model = algorithm.model
        self.observation_space = observation_space
        self.action_space: Any = action_space
        self.rng = np.random.default_rng(seed)
        self.run_dir: Path | None = None
        self._observations = Observations(
            observation_space,
            normalize=normalize_obs,
            keep_uint8=getattr(model, "accepts_uint8", False),
        )
        self._rewards = RewardScaler(gamma) if normalize_reward else None
        self._scaler = ActionScaler(action_space) if isinstance(action_space, spaces.Box) else None
        self._action_size = int(spaces.flatdim(action_space))
        self._place = place_of(model)
        self._layers = model.sublayers(include_self=True)

    def predict(self, obs: Any, state: Any = None) -> Any:
        """Return the best action for one observation, or a batch of actions for a batch.

        Observations are as the environment gives them, and actions are in its units and dtype.
        A recurrent agent returns ``(action, state)``. Its state is float32 ``[state_size]``, or
        ``[B, state_size]`` for a batch; at an episode's start it is zero, or None.

        Raises:
            InputError: An observation or the state has another shape, or is not finite.
        """
        return self._choose(obs, state, None)

    def sample(self, obs: Any, state: Any = None, *, rng: np.random.Generator | None = None) -> Any:
        """As :meth:`predict`, but exploring, with ``rng`` or else the agent's generator."""
        return self._choose(obs, state, rng or self.rng)

    def act(self, obs: Any) -> np.ndarray:
        """Return training actions for ``[N, ...]``: int64 ``[N]`` from 0, or float32 ``[N, D]``."""
        with self._inference():
            return self._explore(self._tensors(obs), self.rng)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        """Map a batch of the policy's actions to the environment's units, clipped to its bounds."""
        if self._scaler is None:
            return action + self.action_space.start
        return self._scaler.to_env(action.reshape(len(action), *self.action_space.shape))

    def observe(self, step: Experience, first_copy: int = 0) -> None:
        """Take in one step, ``[N, ...]``, of the environment copies from ``first_copy`` on."""
        raise NotImplementedError(f"{type(self).__name__} does not define observe")

    def update(self, progress: float = 0.0) -> dict[str, float]:
        """Learn from what was observed, and return the losses, if any, by name.

        ``progress`` is the share of the run that is done, from 0 to 1, for schedules.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define update")

    def restart(self) -> None:
        """Forget the episodes under way, because every environment copy starts anew."""
        if self._rewards:
            self._rewards.restart()

    def state_dict(self) -> dict[str, Any]:
        """Return the algorithm's state, the running statistics and the generator's state."""
        return {
            **super().state_dict(),
            "observations": self._observations.state_dict(),
            "rewards": self._rewards.state_dict() if self._rewards else None,
            "rng": self.rng.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned.

        Raises:
            InputError: The state is of another algorithm, architecture or normalisation.
        """
        super().load_state_dict(state)
        self._observations.load_state_dict(state["observations"])
        if self._rewards and state["rewards"]:
            self._rewards.load_state_dict(state["rewards"])
        self.rng.bit_generator.state = state["rng"]

    def _choose(self, obs: Any, state: Any, rng: np.random.Generator | None) -> Any:
        obs, single = self._observations.as_batch(obs)
        memory = self._checked_state(state, () if single else (self._observations.count(obs),))
        with self._inference():
            obs = self._tensors(obs)
            chosen = self._explore(obs, rng, *memory) if rng else self._best_action(obs, *memory)
        action, state = chosen if memory else (chosen, None)
        action, rows = self.to_env(action if rng else action.numpy()), 0 if single else slice(None)
        return (action[rows], state.numpy()[rows]) if memory else action[rows]

    def _checked_state(self, state: Any, outer: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Return a recurrent policy's state as its one further argument, and else no argument."""
        if not self.state_size:
            if state is not None:
                raise InputError("state must be None, since this policy is not recurrent")
            return ()
        shape = (*outer, self.state_size)
        state = np.zeros(shape) if state is None else np.asarray(state, np.float32)
        if state.shape != shape or not np.isfinite(state).all():
            raise InputError(f"state must be finite and have shape {shape}, got {state.shape}")
        return (self._tensor(state.reshape(-1, self.state_size)),)

    def _best_action(self, obs: Any) -> Any:
        """Return the best actions, in the policy's units, for a batch of tensors.

        A recurrent agent's also takes a state, and returns the actions and the next state.
        """
        return self.alg.predict(obs)

    def _explore(self, obs: Any, rng: np.random.Generator) -> Any:
        """As ``_best_action``, but exploring, and with the actions as an array."""
        raise NotImplementedError

    def _check_width(self, output: np.ndarray) -> np.ndarray:
        if output.shape[1:] != (self._action_size,):
            raise InputError(
                f"the model's policy must give shape [B, {self._action_size}] for "
                f"{self.action_space}, got {list(output.shape)}"
            )
        return output

    def _tensors(self, obs: Any) -> Any:
        return self._observations.tensors(obs, self._place)

    def _tensor(self, array: Any, dtype: Any = np.float32) -> Tensor:
        return to_tensor(np.asarray(array, dtype), self._place)

    @contextlib.contextmanager
    def _inference(self) -> Iterator[None]:
        """Run in eval mode, without gradients. ``Layer.eval`` takes longer than a small network."""
        training = [vars(layer) for layer in self._layers if layer.training]
        for attributes in training:
            attributes["training"] = False
        try:
            with paddle.no_grad():
                yield
        finally:
            for attributes in training:
                attributes["training"] = True
