"""Ways for a deterministic policy to explore, in the policy's units."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import Nest, leaves
from parl_algos.ops.heads import ActionHead


class Exploration:
    """Turns a policy's best actions into exploring ones. A subclass defines :meth:`explore`."""

    def explore(
        self,
        action: Nest,
        head: ActionHead,
        mask: np.ndarray | None,
        rng: np.random.Generator,
        steps: int,
    ) -> Nest:
        """Return the actions to take, in the form of ``action``.

        Args:
            action: Each copy's best action: arrays ``[N, ...]`` in the policy's units.
            head: The action space's head.
            mask: Bool ``[N, mask_size]``, or None where every action is legal.
            rng: The generator to draw from.
            steps: The environment steps that the run has taken, for a schedule.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define explore")

    def reset(self, rows: np.ndarray | None = None) -> None:
        """Start anew in the copies with these indices, or in all."""

    def state_dict(self) -> dict[str, Any]:
        """Return what the next draw depends on, besides the generator."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""


class EpsilonGreedy(Exploration):
    """Takes a uniformly drawn legal action with probability epsilon, and otherwise the best one.

    Epsilon falls linearly from ``start`` to ``end`` over the run's first ``steps`` steps. With
    ``each_part``, the parts of a tuple or dict of actions, such as a team's, decide on their own.

    Raises:
        InputError: ``start`` or ``end`` is not from 0 to 1, or ``steps`` is not positive.
    """

    def __init__(
        self, start: float = 1.0, end: float = 0.05, steps: int = 10_000, *, each_part: bool = False
    ) -> None:
        self._each_part = each_part
        self._start = check_number("start", start, 0, 1)
        self._end = check_number("end", end, 0, 1)
        self._steps = check_count("steps", steps)

    def explore(
        self,
        action: Nest,
        head: ActionHead,
        mask: np.ndarray | None,
        rng: np.random.Generator,
        steps: int,
    ) -> Nest:
        """Replace whole rows of ``action`` by uniform draws."""
        epsilon = self._start + (self._end - self._start) * min(steps / self._steps, 1.0)
        count = len(leaves(action)[0])
        stays_greedy = rng.random(count) >= epsilon
        chosen = head.uniform(count, rng, mask)
        for drawn, best in zip(leaves(chosen), leaves(action), strict=True):
            drawn[stays_greedy] = best[stays_greedy]
            if self._each_part:
                stays_greedy = rng.random(count) >= epsilon
        return chosen


class Noise(Exploration):
    """Adds noise to continuous actions in [-1, 1]. One without memory defines only :meth:`draw`."""

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Return float32 noise of ``shape``, which is ``(copies, action size)``."""
        raise NotImplementedError(f"{type(self).__name__} does not define draw")

    def explore(
        self,
        action: Nest,
        head: ActionHead,
        mask: np.ndarray | None,
        rng: np.random.Generator,
        steps: int,
    ) -> Nest:
        """Add a draw to ``action``, and clip the sum to [-1, 1]."""
        best = np.asarray(action)
        return (best + self.draw(best.shape, rng)).clip(-1, 1)


class GaussianNoise(Noise):
    """Independent normal noise of standard deviation ``sigma``.

    Raises:
        InputError: ``sigma`` is negative.
    """

    def __init__(self, sigma: float = 0.1) -> None:
        self._sigma = check_number("sigma", sigma, 0)

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Return float32 noise of ``shape``."""
        return self._sigma * rng.standard_normal(shape, dtype=np.float32)


class OrnsteinUhlenbeckNoise(Noise):
    """Noise that drifts back to zero, ``x += -theta * x + sigma * normal``, in each copy.

    Raises:
        InputError: ``sigma`` is negative, or ``theta`` is not from 0 to 1.
    """

    def __init__(self, sigma: float = 0.2, theta: float = 0.15) -> None:
        self._kicks = GaussianNoise(sigma)
        self._theta = check_number("theta", theta, 0, 1)
        self._x: np.ndarray = np.zeros((0, 0), np.float32)

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Advance one step, and return float32 noise of ``shape``. A new shape starts from zero."""
        before = self._x if self._x.shape == tuple(shape) else np.float32(0)
        self._x = (1 - self._theta) * before + self._kicks.draw(shape, rng)
        return self._x.copy()

    def reset(self, rows: np.ndarray | None = None) -> None:
        """Set the noise of these copies, or of all, to zero."""
        self._x[slice(None) if rows is None else rows[rows < len(self._x)]] = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the current noise."""
        return {"x": self._x.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        self._x = np.array(state.get("x", self._x))


class GatedNoise(Noise):
    """Gives each row all of another noise with probability ``epsilon``, and otherwise none.

    From an ``epsilon`` of 1 on, every row gets its noise.

    Raises:
        InputError: ``epsilon`` is negative.
    """

    def __init__(self, noise: Noise, epsilon: float) -> None:
        self._noise = noise
        self._epsilon = check_number("epsilon", epsilon, 0)

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Return float32 noise of ``shape``, with one gate for each row."""
        noise = self._noise.draw(shape, rng)
        noise[rng.random(shape[0]) >= self._epsilon] = 0
        return noise

    def reset(self, rows: np.ndarray | None = None) -> None:
        """Reset the inner noise."""
        self._noise.reset(rows)

    def state_dict(self) -> dict[str, Any]:
        """Return the inner noise's state."""
        return self._noise.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the inner noise's state."""
        self._noise.load_state_dict(state)
