"""Notice an environment that draws from a generator which no seed of a run governs."""

import pickle
import random
from collections.abc import Callable
from typing import Any, SupportsFloat, TypeVar

import gymnasium
import numpy as np

from parl_algos._base.notices import warn
from parl_algos._base.types import Nest, NestLike
from parl_algos._envs.types import Info

Result = TypeVar("Result")

# Reading both generators takes as long as several steps of a light environment. So the first calls
# are watched, and later one in many. If that finds that somebody has drawn in between, a longer
# spell of watching tells whether it is the environment.
_FIRST_CALLS = 16
_INTERVAL = 250
_SPELL = 1000
_MOST_SPELLS = 3


class DrawWatch(gymnasium.Wrapper):
    """Builds an environment, and warns of ``np.random``, ``random`` or an unseeded generator."""

    def __init__(self, build: Callable[[], gymnasium.Env]) -> None:
        self._states = _generator_states()
        self._calls_to_watch, self._calls_to_skip = _FIRST_CALLS, 0
        self._spells_left = _MOST_SPELLS
        # The second reset gets no seed, which many pass on to a new generator.
        self._is_seeded, self._resets_to_search = False, 2
        super().__init__(self._watch("constructor", build))

    def reset(self, **arguments: Any) -> tuple[Nest, Info]:
        self._is_seeded |= arguments.get("seed") is not None
        if self._calls_to_skip:
            result = self.env.reset(**arguments)
        else:
            result = self._watch("reset", lambda: self.env.reset(**arguments))
        if self._is_seeded and self._resets_to_search:
            self._resets_to_search -= 1
            self._search_own_generators()
        return result

    def step(self, action: NestLike) -> tuple[Nest, SupportsFloat, bool, bool, Info]:
        if self._calls_to_skip:
            self._calls_to_skip -= 1
            return self.env.step(action)
        return self._watch("step", lambda: self.env.step(action))

    def _search_own_generators(self) -> None:
        for name, value in vars(self.env.unwrapped).items():
            if isinstance(value, np.random.Generator) and _was_given_no_seed(value):
                _warn(f"The environment's generator {name!r} has no seed")
                self._resets_to_search = 0

    def _watch(self, method: str, call: Callable[[], Result]) -> Result:
        before = _generator_states()
        if before != self._states and not self._calls_to_watch and self._spells_left:
            self._calls_to_watch = _SPELL
            self._spells_left -= 1
        result = call()
        self._states = _generator_states()
        used = [name for name in before if before[name] != self._states[name]]
        if used:
            _warn(f"The environment's {method} draws from the global {' and '.join(used)}")
            self._calls_to_skip = -1  # Counting down from here never ends.
        elif self._calls_to_watch:
            self._calls_to_watch -= 1
        else:
            self._calls_to_skip = _INTERVAL
        return result


def _generator_states() -> dict[str, object]:
    state = np.random.get_state(legacy=False)  # A dict with arrays, which == cannot compare.
    return {"np.random": pickle.dumps(state), "random": random.getstate()}


def _was_given_no_seed(generator: np.random.Generator) -> bool:
    """NumPy then takes 128 bits from the system, far more than any seed that a program gives."""
    entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy.bit_length() > 96


def _warn(finding: str) -> None:
    warn(
        "unseeded draws",
        f"{finding}, so a run may neither repeat nor resume exactly. Call super().reset(seed=seed) "
        "in reset, and draw only from self.np_random, in reset and step.",
    )
