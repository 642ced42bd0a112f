"""The one record of what happened, which every layer passes on."""

from typing import Any, NamedTuple


class Experience(NamedTuple):
    """Steps of an environment. All fields share their leading axes, such as ``[B]`` or ``[B, T]``.

    Fields hold NumPy arrays, and Paddle tensors once an agent hands them to its algorithm.
    """

    obs: Any
    """What the agent saw: an array, or a tuple or dict of arrays."""
    action: Any
    """What it did."""
    reward: Any
    """The reward of that action, float32."""
    discount: Any
    """Whether to bootstrap, float32: 0 where the episode terminated and 1 otherwise.

    An n-step sample folds the extra powers of gamma into it.
    """
    next_obs: Any
    """The true successor of ``obs``, never the first observation of the next episode."""
    last: Any
    """Where a trace stops, bool: true where the episode ended for any reason."""
    extras: Any = ()
    """A dict of further arrays, or ``()``."""
