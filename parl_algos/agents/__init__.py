"""Ready agents: they explore, convert between arrays and tensors, and call their algorithm."""

import parl_algos._backend  # noqa: F401
from parl_algos.agents.exploration import GatedNoise, GaussianNoise, Noise, OrnsteinUhlenbeckNoise
from parl_algos.agents.off_policy import OffPolicyAgent
from parl_algos.agents.on_policy import OnPolicyAgent
from parl_algos.agents.policy import PolicyAgent
from parl_algos.agents.reinforce import ReinforceAgent

__all__ = [
    "GatedNoise",
    "GaussianNoise",
    "Noise",
    "OffPolicyAgent",
    "OnPolicyAgent",
    "OrnsteinUhlenbeckNoise",
    "PolicyAgent",
    "ReinforceAgent",
]
