"""From observations to actions: action heads, actors and exploration. Nothing here learns."""

import parl_algos._backend  # noqa: F401
