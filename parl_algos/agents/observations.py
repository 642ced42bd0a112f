"""From an environment's observations to a model's inputs."""

import copy
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import suggestion
from parl_algos._base.nest import Nest, NestLike, leaves, map_nest, named_leaves, pack, pick
from parl_algos.agents.normalize import Standardizer
from parl_algos.data import ArraySpec, spec_from_space
from parl_algos.data.spaces import is_image, nest_of_space, space_to_json, split_space
from parl_algos.data.specs import SpecNest, is_finite
from parl_algos.errors import InputError, InputTypeError
from parl_algos.ops.device import Place, is_accelerator
from parl_algos.ops.private_api import to_tensor

_PIXEL_BOUNDS = ((0, 255), (0, 1), (-1, 1))
_Scores = TypeVar("_Scores", np.ndarray, Tensor)

Normalize = bool | Sequence[str]
"""Whether to standardise observations, or the keys of the parts to standardise."""


class Part:
    """One leaf of the observation space.

    Attributes:
        dtype: What the numbers are read as: int64, uint8 or float32.
        standardizer: Its running statistics, if it is standardised.
    """

    def __init__(self, name: str, space: spaces.Space, keep_uint8: bool) -> None:
        self.name = name
        self.space = space
        self.shape = tuple(space.shape or ())
        discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.dtype = "int64" if discrete else "uint8" if space.dtype == np.uint8 else "float32"
        self.model_dtype = "float32" if self.dtype == "uint8" and not keep_uint8 else self.dtype
        self._array_dtype = np.dtype(self.model_dtype)
        self.standardizer: Standardizer | None = None
        # A network that takes bytes divides them by their bound, and so it will the scores.
        self._score_factor = 1
        if self.model_dtype == "uint8" and isinstance(space, spaces.Box):
            self._score_factor = max(1, int(space.high.max(initial=1)))

    @property
    def stored_dtype(self) -> str:
        """What a memory keeps. Readings such as 1e9 + x lose their x in float32."""
        is_wide = self.standardizer and not np.can_cast(np.dtype(self.space.dtype), np.float32)
        return "float64" if is_wide else self.dtype

    @property
    def exported_dtype(self) -> str:
        """What an exported graph takes."""
        is_blurred = self.standardizer and self.standardizer.needs_float64
        return self.stored_dtype if is_blurred else self.dtype

    def check_numbers(self, value: np.ndarray) -> None:
        """Refuse floats that are not finite, and fractions that the cast to int64 would cut."""
        if value.dtype.kind != "f":
            return
        if not is_finite(value):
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

    def prepare(self, value: np.ndarray) -> np.ndarray:
        """Return a batch as the model takes it."""
        if self.standardizer:
            return self._for_model(self.standardizer.standardize(value))
        # Pixels that the caller has made floats stay floats: a cast could wrap them around.
        floats = self.dtype == "uint8" and value.dtype != np.uint8
        return np.asarray(value, np.float32 if floats else self._array_dtype, "C")

    def upload(self, value: np.ndarray, place: "Place | None") -> Tensor:
        """Return that as a tensor on ``place``."""
        is_bytes = not self.standardizer and value.dtype == self.dtype == "uint8"
        if is_bytes and is_accelerator(place):
            return self.prepare_tensor(to_tensor(value, place))  # A quarter of the floats' bytes.
        return to_tensor(self.prepare(value), place)

    def prepare_tensor(self, tensor: Tensor) -> Tensor:
        """As :meth:`upload`, by tensor operations that can be exported."""
        if self.standardizer:
            dtype = "float64" if self.exported_dtype == "float64" else "float32"
            scores = self.standardizer.standardize_tensor(tensor.astype(dtype), dtype)
            return self._for_model(scores)
        return tensor if self.model_dtype == self.dtype else tensor.astype(self.model_dtype)

    def _for_model(self, scores: _Scores) -> _Scores:
        return scores if self._score_factor == 1 else scores * self._score_factor


def is_under(name: str, key: str) -> bool:
    """Say whether the part of this ``name``, such as ``obs.arm.angle``, lies at or in ``key``."""
    return f"{name}.".startswith(f"obs.{key}.")


def check_names_differ(names: Sequence[str]) -> None:
    """Refuse parts that go by one name, as the key ``a.b`` and the key ``b`` inside ``a`` do."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"two parts of a space are named {name}; rename the key with a dot")


class Observations:
    """Checks, casts and optionally standardises the observations of one space.

    Args:
        space: The observation space.
        normalize: True standardises every ``Box`` that is no image. Keys name the parts instead.
        keep_uint8: Whether the model takes bytes as they are.
        image_parts: The positions of the leaves that a built-in encoder scales as images. None
            stands for a network of the user's own, which gets bytes and pixels as they are.
        critic_only: The keys that a policy does without.

    Attributes:
        visible: The same for the rest of the keys, by the same statistics.

    Raises:
        InputError: A key names nothing that can be standardised.
    """

    def __init__(
        self,
        space: spaces.Space,
        *,
        normalize: Normalize,
        keep_uint8: bool,
        image_parts: Collection[int] | None = None,
        critic_only: Sequence[str] = (),
    ) -> None:
        space_to_json(space)  # Refuses the spaces that a run could not save.
        self.structure = nest_of_space(space)
        self._nested = isinstance(self.structure, tuple | dict)
        named = named_leaves(self.structure, "obs")
        self.parts = [Part(name, leaf, keep_uint8) for name, leaf in named]
        self._normalizes = bool(normalize)
        self._numeric = [
            part for i, part in enumerate(self.parts) if _is_numeric(part, i, image_parts)
        ]
        if isinstance(normalize, bool | np.bool_):
            chosen = self._numeric if normalize else []
        else:
            keys = [normalize] if isinstance(normalize, str) else normalize
            chosen = [part for key in keys for part in self._numeric_parts_under(key)]
        self._standardize_only({part.name for part in chosen})
        self.visible = self._without(space, critic_only) if critic_only else self

    def fitting(self, obs: NestLike) -> "Observations":
        """Return :attr:`visible` if ``obs`` lacks a part that only critics see, and else this."""
        if self.visible is self:
            return self
        try:
            pick(self.structure, obs)
        except (LookupError, TypeError, ValueError):
            return self.visible
        return self

    @property
    def spec(self) -> SpecNest:
        """The shapes and dtypes in which a memory keeps an observation."""
        return pack(self.structure, [ArraySpec(p.shape, p.stored_dtype) for p in self.parts])

    @property
    def lacks_statistics(self) -> bool:
        """Whether a part is to be standardised, and nothing has been measured yet."""
        return {each.is_empty for each in self._standardizers.values()} == {True}

    def as_batch(self, obs: NestLike) -> tuple[Nest, bool]:
        """Check one observation or a batch; return a batch, and whether it was only one."""
        if not self._nested and type(obs) is np.ndarray and obs.dtype.kind == "f":
            (only,) = self.parts
            if obs.shape == only.shape:  # The usual call of predict, where a microsecond counts.
                only.check_numbers(obs)
                return obs[None], True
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
        return len(leaves(obs)[0] if self._nested else obs)

    def tensors(self, obs: Nest, place: "Place | None") -> Nest:
        """Turn a batch into the model's input."""
        tensors = [
            part.upload(value, place)
            for part, value in zip(self.parts, self._leaves(obs), strict=True)
        ]
        return pack(self.structure, tensors) if self._nested else tensors[0]

    def arrays(self, obs: Nest) -> Nest:
        """As :meth:`tensors`, but leave the input in arrays."""
        if not self._nested:
            return self.parts[0].prepare(cast(np.ndarray, obs))
        pairs = zip(self.parts, leaves(obs), strict=True)
        return pack(self.structure, [part.prepare(value) for part, value in pairs])

    def from_tensors(self, named: Mapping[str, Tensor]) -> Nest:
        """As :meth:`tensors`, from a tensor for each part's name."""
        return pack(self.structure, [part.prepare_tensor(named[part.name]) for part in self.parts])

    def measure(self, obs: Nest, rows: Sequence[np.ndarray] | np.ndarray | None = None) -> None:
        """Add a batch to the running statistics, if there are any.

        ``rows`` has a bool ``[B]`` for each part, which says which rows count.
        """
        for i, (part, value) in enumerate(zip(self.parts, self._leaves(obs), strict=True)):
            if part.standardizer and rows is None:
                part.standardizer.update(value)
            elif part.standardizer and rows is not None and rows[i].any():
                part.standardizer.update(value[rows[i]])

    def means(self) -> Nest:
        """Return the mean of all that was measured, as a batch of one; None for other parts."""
        means = [part.standardizer and part.standardizer.mean[None] for part in self.parts]
        return pack(self.structure, means)

    def state_dict(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self._standardizers.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the statistics. The weights were trained on them, so they decide the parts."""
        boxes = {part.name for part in self.parts if isinstance(part.space, spaces.Box)}
        floats = {p.name for p in self._numeric if p.standardizer and p.dtype == "float32"}
        may_standardize = boxes if self._normalizes else set()
        if not floats <= set(state) <= may_standardize:
            raise InputError(
                f"the saved policy normalises {sorted(state) or 'nothing'}, and this one "
                f"{sorted(self._standardizers) or 'nothing'}; use the same normalize_obs"
            )
        self._standardize_only(set(state))
        for name, standardizer in self._standardizers.items():
            standardizer.load_state_dict(state[name])

    def _without(self, space: spaces.Space, keys: Sequence[str]) -> "Observations":
        view = copy.copy(self)
        view.structure = nest_of_space(cast(spaces.Space, split_space(space, keys)[0]))
        names = {name for name, _ in named_leaves(view.structure, "obs")}
        view.parts = [part for part in self.parts if part.name in names]
        view.visible = view
        return view

    def _standardize_only(self, names: Collection[str]) -> None:
        check_names_differ([part.name for part in self.parts if part.name in names])
        self._standardizers: dict[str, Standardizer] = {}
        for part in self.parts:
            if part.name in names:
                part.standardizer = part.standardizer or Standardizer(cast(spaces.Box, part.space))
                self._standardizers[part.name] = part.standardizer
            else:
                part.standardizer = None

    def _numeric_parts_under(self, key: str) -> list[Part]:
        found = [part for part in self._numeric if is_under(part.name, key)]
        if found:
            return found
        keys = [part.name.removeprefix("obs.") for part in self._numeric if self._nested]
        if not keys:
            raise InputError(
                f"normalize_obs names the key {key!r}, and the observation has no key to "
                "standardise; give true or false"
            )
        raise InputError(
            f"normalize_obs must name keys that hold a Box which is no image, of {keys!s:.200}, "
            f"got {key!r}.{suggestion(str(key), keys)}"
        )

    def _leaves(self, obs: Nest) -> list[Any]:
        return leaves(obs) if self._nested else [obs]


def _is_numeric(part: Part, position: int, image_parts: Collection[int] | None) -> bool:
    """Say whether a part holds numbers in units of their own, and neither choices nor pixels."""
    space = part.space
    if not isinstance(space, spaces.Box) or not space.low.size:
        return False
    if image_parts is not None:
        return position not in image_parts
    are_pixels = is_image(space) and (space.low.min(), space.high.max()) in _PIXEL_BOUNDS
    return part.dtype != "uint8" and not are_pixels
