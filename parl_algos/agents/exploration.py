"""Ways for a deterministic policy to explore."""

from parl_algos._acting.exploration import (
    EpsilonGreedy,
    Exploration,
    GatedNoise,
    GaussianNoise,
    Noise,
    OrnsteinUhlenbeckNoise,
)

__all__ = [
    "EpsilonGreedy",
    "Exploration",
    "GatedNoise",
    "GaussianNoise",
    "Noise",
    "OrnsteinUhlenbeckNoise",
]
