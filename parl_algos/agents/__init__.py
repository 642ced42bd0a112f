"""The two agents: they explore, convert between arrays and tensors, and call their algorithm."""

import parl_algos.ops.backend  # noqa: F401
from parl_algos.agents.actor import Actor
from parl_algos.agents.exploration import (
    EpsilonGreedy,
    Exploration,
    GatedNoise,
    GaussianNoise,
    Noise,
    OrnsteinUhlenbeckNoise,
)
from parl_algos.agents.policy import PolicyAgent
from parl_algos.agents.replay import ReplayAgent
from parl_algos.agents.rollout import RolloutAgent
from parl_algos.ops.heads import ActionHead, action_head

OffPolicyAgent = ReplayAgent
ReinforceAgent = RolloutAgent

__all__ = [
    "ActionHead",
    "Actor",
    "EpsilonGreedy",
    "Exploration",
    "GatedNoise",
    "GaussianNoise",
    "Noise",
    "OffPolicyAgent",
    "OrnsteinUhlenbeckNoise",
    "PolicyAgent",
    "ReinforceAgent",
    "ReplayAgent",
    "RolloutAgent",
    "action_head",
]
