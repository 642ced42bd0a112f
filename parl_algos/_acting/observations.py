"""From an environment's observations to a model's inputs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from paddle import Tensor

from parl_algos._acting.normalize import RunningMoments
from parl_algos._base.nest import leaves, map_nest, named_leaves, pack
from parl_algos._base.spaces import nest_of_space
from parl_algos._base.types import Nest, NestLike
from parl_algos._envs.spaces import space_to_json
from parl_algos._paddle.device import Place, is_accelerator
from parl_algos._paddle.private_api import to_tensor
from parl_algos._paddle.tensors import constant_like
from parl_algos.data import ArraySpec, spec_from_space
from parl_algos.errors import InputError, InputTypeError


class Part:
    """One leaf of the observation space."""

    def __init__(self, name: str, space: spaces.Space, normalize: bool, keep_uint8: bool) -> None:
        self.name, self.space, self.shape = name, space, tuple(space.shape or ())
        discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.dtype = "int64" if discrete else "uint8" if space.dtype == np.uint8 else "float32"
        self.model_dtype = "float32" if self.dtype == "uint8" and not keep_uint8 else self.dtype
        measured = normalize and self.dtype == "float32" and isinstance(space, spaces.Box)
        self.moments = RunningMoments(self.shape) if measured else None

    def check_numbers(self, value: np.ndarray) -> None:
        """Refuse floats that are not finite, and fractions that the cast to int64 would cut."""
        if value.dtype.kind != "f":
            return
        if not np.isfinite(value).all():
            raise InputError(f"{self.name} must be finite, got NaN or infinity")
        if self.dtype == "int64" and (fractions := value[value % 1 != 0]).size:
            raise InputError(f"{self.name} must hold whole numbers, got {fractions[0]}")

    def check_range(self, batch: np.ndarray) -> None:
        """Refuse a discrete value that the space does not have."""
        if not isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete):
            return
        bounds = spec_from_space(self.space)
        outside = batch[(batch < bounds.minimum) | (batch > bounds.maximum)]
        if outside.size:
            raise InputError(f"{self.name} must lie in {self.space}, got {outside[0]}")

    def upload(self, value: np.ndarray, place: "Place | None") -> Tensor:
        """Return a batch as the model takes it, on ``place``."""
        if value.dtype == self.dtype == "uint8" and is_accelerator(place):
            return self.prepare_tensor(to_tensor(value, place))  # A quarter of the floats' bytes.
        # Pixels that the caller has made floats stay floats: a cast could wrap them around.
        floats = self.dtype == "uint8" and value.dtype != np.uint8
        value = value.astype("float32" if floats else self.model_dtype, copy=False)
        return to_tensor(self.moments.standardize(value) if self.moments else value, place)

    def prepare_tensor(self, tensor: Tensor) -> Tensor:
        """As :meth:`upload`, by tensor operations that can be exported."""
        if self.model_dtype != self.dtype:
            tensor = tensor.astype(self.model_dtype)
        if self.moments is None:
            return tensor
        return self.moments.standardize(
            tensor, lambda x: constant_like(np.asarray(x)[None], tensor)
        )


def check_names_differ(names: Sequence[str]) -> None:
    """Refuse parts that go by one name, as the key ``a.b`` and the key ``b`` inside ``a`` do."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"two parts of a space are named {name}; rename the key with a dot")


class Observations:
    """Checks, casts and optionally normalises the observations of one space.

    The leaves at ``image_parts`` are never normalised: the model scales pixels by their bounds.
    """

    def __init__(
        self,
        space: spaces.Space,
        *,
        normalize: bool,
        keep_uint8: bool,
        image_parts: Collection[int] = (),
    ) -> None:
        space_to_json(space)  # Refuses the spaces that a run could not save.
        self.structure = nest_of_space(space)
        self.parts = [
            Part(name, leaf, normalize and i not in image_parts, keep_uint8)
            for i, (name, leaf) in enumerate(named_leaves(self.structure, "obs"))
        ]
        self.spec = pack(self.structure, [ArraySpec(p.shape, p.dtype) for p in self.parts])
        self._nested = isinstance(self.structure, tuple | dict)
        check_names_differ([part.name for part in self.parts if part.moments])
        self._measured = {part.name: part.moments for part in self.parts if part.moments}
        self.normalizes = bool(self._measured)

    def as_batch(self, obs: NestLike) -> tuple[Nest, bool]:
        """Check one observation or a batch; return a batch, and whether it was only one."""
        try:
            nest = map_nest(lambda _, leaf: np.asarray(leaf), self.structure, obs)
        except (LookupError, TypeError, ValueError) as error:
            names = ", ".join(part.name for part in self.parts)
            raise InputTypeError(f"obs must hold arrays for {names}, got {obs!r:.200}") from error
        values = self._leaves(nest)
        outer = values[0].shape[:1] if values[0].ndim > len(self.parts[0].shape) else ()
        for part, value in zip(self.parts, values, strict=True):
            if value.dtype.kind not in "biuf":
                raise InputTypeError(f"{part.name} must hold numbers, got {value!r:.200}")
            if value.shape != outer + part.shape or outer == (0,):
                raise InputError(
                    f"{part.name} must have shape {part.shape}, or be a batch of such, "
                    f"got {value.shape}"
                )
            part.check_numbers(value)
        return (nest, False) if outer else (map_nest(lambda value: value[None], nest), True)

    def check_ranges(self, obs: Nest) -> None:
        """Refuse a batch in which a discrete part lies outside its space."""
        for part, value in zip(self.parts, self._leaves(obs), strict=True):
            part.check_range(value)

    def count(self, obs: Nest) -> int:
        """Return the number of observations in a batch."""
        return len(self._leaves(obs)[0])

    def tensors(self, obs: Nest, place: "Place | None") -> Nest:
        """Turn a batch into the model's input."""
        tensors = [
            part.upload(value, place)
            for part, value in zip(self.parts, self._leaves(obs), strict=True)
        ]
        return pack(self.structure, tensors) if self._nested else tensors[0]

    def from_tensors(self, named: Mapping[str, Tensor]) -> Nest:
        """As :meth:`tensors`, from a tensor for each part's name."""
        return pack(self.structure, [part.prepare_tensor(named[part.name]) for part in self.parts])

    def measure(self, obs: Nest) -> None:
        """Add a batch to the running statistics, if there are any."""
        for part, value in zip(self.parts, self._leaves(obs), strict=True):
            if part.moments:
                part.moments.update(value)

    def state_dict(self) -> dict[str, Any]:
        return {name: moments.state_dict() for name, moments in self._measured.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if set(state) != set(self._measured):
            raise InputError(
                f"the saved policy normalises {sorted(state) or 'nothing'}, and this one "
                f"{sorted(self._measured) or 'nothing'}; use the same normalize_obs"
            )
        for name, moments in self._measured.items():
            moments.load_state_dict(state[name])

    def _leaves(self, obs: Nest) -> list[Any]:
        return leaves(obs) if self._nested else [obs]
