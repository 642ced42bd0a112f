"""Load a saved state whole, or not at all."""

from collections.abc import Mapping
from typing import Any, Protocol

from parl_algos._base.types import State
from parl_algos.errors import InputError

# An agent's state has this key only once the agent has met a mask.
_OPTIONAL_KEYS = {"trained_with_masks"}


class Stateful(Protocol):
    """Anything that can be saved and restored."""

    def state_dict(self) -> State:
        """Return the state."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore it."""


def load_all_or_nothing(agent: Stateful, state: Mapping[str, Any], source: object) -> None:
    """Load ``state``, which came from ``source``. After an error the agent is as it was."""
    before = agent.state_dict()
    if set(before) - _OPTIONAL_KEYS != set(state) - _OPTIONAL_KEYS:
        raise InputError(
            f"{source} holds {sorted(state)}, but {type(agent).__name__} keeps {sorted(before)}; "
            "pass model= to take only the weights"
        )
    try:
        agent.load_state_dict(state)
    except BaseException:
        agent.load_state_dict(before)
        raise
