"""Give each copy of an environment its own ``np.random`` and ``random``, which a seed governs.

While a copy's code runs, the two global generators hold that copy's state, and a generator that
is made without a seed takes one from them. Afterwards they are the caller's again. No trial could
rule out a rare draw, so this is done for every environment, and must cost next to nothing.
"""

import _random
import contextlib
import ctypes
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from parl_algos._base.attributes import own_attributes
from parl_algos._base.nest import Nest, NestLike
from parl_algos.env.infos import Info, Options
from parl_algos.env.legacy_gym import all_layers

AnyGenerator = np.random.Generator | np.random.RandomState | random.Random

_GLOBAL_RANDOM: Any = random.random.__self__  # type: ignore[attr-defined]
_SEED_GLOBAL_RANDOM = random.seed
_SEED_RANDOM = random.Random.seed
# Wherever NumPy is given no seed, it asks this module's `randbits` for the system's entropy.
_NUMPY_SEEDING: Any = np.random.bit_generator
_SYSTEM_ENTROPY = _NUMPY_SEEDING.randbits


def _state_bytes(generator: random.Random) -> memoryview:
    """Return a generator's state, in place: the plain numbers that follow the object's header.

    ``getstate`` and ``setstate`` convert 625 numbers, which takes longer than a light step.
    """
    size = _random.Random.__basicsize__ - object.__basicsize__
    address = id(generator) + object.__basicsize__
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


_GLOBAL_STATE = _state_bytes(_GLOBAL_RANDOM)


class _Globals:
    """What the global generators hold for one owner. This class is for the program itself."""

    def __init__(self) -> None:
        self._numpy: np.random.BitGenerator = np.random.MT19937(0)
        self._python = b""
        self._spare_normal: float | None = None
        self._numpy_seed: int | None = None
        self._given_out: set[int] | None = None

    def note(self, origin: int) -> None:
        """Remember what :func:`_origin` will say of a generator that was given no seed."""
        if self._given_out is not None:
            self._given_out.add(origin)

    def hand_over_to(self, other: "_Globals") -> None:
        """Keep the state of the global generators, and give them that of ``other``."""
        self._numpy = get_bit_generator()
        self._python = _GLOBAL_STATE.tobytes()
        self._spare_normal = _GLOBAL_RANDOM.gauss_next
        set_bit_generator(other._numpy)
        _GLOBAL_STATE[:] = other._python
        _GLOBAL_RANDOM.gauss_next = other._spare_normal
        if other._numpy_seed is not None:
            np.random.seed(other._numpy_seed)
            other._numpy_seed = None


# The last one's state is installed. Blocks may nest, and those of several threads may overlap.
_owners = [_Globals()]
_owners_lock = threading.RLock()
# The garbage collector may close an environment at any line, even while the generators change
# hands. Such a block leaves them as they are.
_handing_over: list[_Globals] = []


class Draws(_Globals):
    """A seeded state of the global generators, which they have inside a ``with`` block."""

    def __init__(self, seed: int | str) -> None:
        super().__init__()
        self._unseeded: list[AnyGenerator] = []
        self.seed(seed)

    def seed(self, seed: int | str) -> int:
        """Seed the generators, and return another seed, which depends on this one alone."""
        # As text, since the environment may give the same number to a generator of its own.
        source = random.Random(f"draws {seed}")
        next_seed = source.getrandbits(63)
        self._numpy_seed = source.getrandbits(32)
        for generator in self._unseeded:
            _reseed(generator, source.getrandbits(32))
        self._python = _state_bytes(source).tobytes()
        self._spare_normal = None
        return next_seed

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """As the plain block, but note which generators are made without a seed."""
        self._given_out = set()
        callers_state = np.random.get_state(legacy=False)
        try:
            with self:
                yield
        finally:
            np.random.set_state(callers_state)

    def adopt_generators(self, env: gymnasium.Env) -> None:
        """Have :meth:`seed` seed those of them too that ``env``, or one of its parts, holds."""
        given_out = self._given_out or set()
        self._given_out = None
        if given_out:
            self._unseeded = [each for each in _generators_of(env) if _origin(each) in given_out]

    def __enter__(self) -> None:
        self._exclusively(self._take_over)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._exclusively(self._give_back)

    def _exclusively(self, change: Callable[[], None]) -> None:
        with _owners_lock:
            if _handing_over:
                return
            try:
                _handing_over.append(self)
                change()
            finally:
                _handing_over.clear()

    def _take_over(self) -> None:
        _owners[-1].hand_over_to(self)
        _owners.append(self)
        _NUMPY_SEEDING.randbits = _entropy
        random.seed = _seed_global_random
        random.Random.seed = _seed_random  # type: ignore[method-assign, assignment]

    def _give_back(self) -> None:
        installed = _owners[-1]
        _owners.remove(self)
        if installed is self:
            self.hand_over_to(_owners[-1])
        if len(_owners) == 1:
            _NUMPY_SEEDING.randbits = _SYSTEM_ENTROPY
            random.seed = _SEED_GLOBAL_RANDOM
            random.Random.seed = _SEED_RANDOM  # type: ignore[method-assign]


def _entropy(bits: int) -> int:
    """Stand in for the system's entropy."""
    entropy = _GLOBAL_RANDOM.getrandbits(bits)
    _owners[-1].note(entropy)
    return entropy


def _seed_random(generator: random.Random, a: Any = None, version: int = 2) -> None:
    # A module that was imported inside a block may keep this function beyond it.
    if a is None and len(_owners) > 1:
        a = _GLOBAL_RANDOM.getrandbits(128)
        _owners[-1].note(id(generator))
    _SEED_RANDOM(generator, a, version)


def _seed_global_random(a: Any = None, version: int = 2) -> None:
    _seed_random(_GLOBAL_RANDOM, a, version)


def _generators_of(env: gymnasium.Env) -> list[AnyGenerator]:
    """Return those in the attributes of each layer, and in the attributes of these."""
    values = [value for layer in all_layers(env) for value in _attributes(layer)]
    values += [inner for value in values for inner in _attributes(value)]
    found = {id(value): value for value in values if isinstance(value, AnyGenerator)}
    return list(found.values())


def _attributes(owner: object) -> list[object]:
    return list(own_attributes(owner).values())


def _origin(generator: Any) -> object:
    """Return the entropy that a generator of NumPy was made from, or the id of one of Python."""
    if isinstance(generator, random.Random):
        return id(generator)
    entropy = getattr(generator._bit_generator._seed_seq, "entropy", None)
    return entropy if isinstance(entropy, int) else None


def _reseed(generator: AnyGenerator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


class OwnDraws(gymnasium.Wrapper):
    """Runs a copy under its :class:`Draws`, which are seeded anew for each episode.

    Attributes:
        next_seed: That of the next episode, unless its ``reset`` is given one. It does not depend
            on the actions, so every policy meets the same episodes.
    """

    def __init__(self, env: gymnasium.Env, draws: Draws) -> None:
        super().__init__(env)
        self.next_seed = 0  # A vector environment seeds every first reset.
        self._draws = draws
        self._callers_state: Any = np.random.get_state(legacy=False)

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Nest, Info]:
        self.next_seed = self._draws.seed(self.next_seed if seed is None else seed)
        with self._draws:
            return self.env.reset(seed=seed, options=options)

    def step(self, action: NestLike) -> tuple[Nest, SupportsFloat, bool, bool, Info]:
        with self._draws:
            return self.env.step(action)

    def close(self) -> None:
        with self._draws:
            self.env.close()
        # NumPy draws normal numbers in pairs, and drops the spare one when its generator is
        # swapped. Give it back to a caller who has drawn nothing since.
        before = self._callers_state
        now: Any = np.random.get_state(legacy=False)
        if before["has_gauss"] and repr(before["state"]) == repr(now["state"]):
            np.random.set_state(before)
