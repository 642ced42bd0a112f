"""Names for what environments take and return."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from gymnasium import Space

Info: TypeAlias = dict[str, Any]
"""The dict that ``reset`` and ``step`` return."""

Options: TypeAlias = dict[str, Any] | None
"""The ``options`` of ``reset``."""


class EitherEnv(Protocol):
    """An environment of Gymnasium or of gym, whose methods' signatures differ between releases."""

    observation_space: Space
    action_space: Space

    @property
    def reset(self) -> Callable[..., Any]: ...

    @property
    def step(self) -> Callable[..., Any]: ...

    @property
    def render(self) -> Callable[..., Any]: ...
