"""Ready agents: they explore, convert between arrays and tensors, and call their algorithm."""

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
from parl_algos.agents.off_policy import OffPolicyAgent
from parl_algos.agents.on_policy import OnPolicyAgent
from parl_algos.agents.policy import PolicyAgent
from parl_algos.agents.reinforce import ReinforceAgent
from parl_algos.agents.replay import ReplayAgent
from parl_algos.agents.rollout import RolloutAgent
from parl_algos.agents.team_replay import TeamReplayAgent
from parl_algos.agents.team_rollout import TeamRolloutAgent
from parl_algos.ops.heads import ActionHead, action_head

__all__ = [
    "ActionHead",
    "Actor",
    "EpsilonGreedy",
    "Exploration",
    "GatedNoise",
    "GaussianNoise",
    "Noise",
    "OffPolicyAgent",
    "OnPolicyAgent",
    "OrnsteinUhlenbeckNoise",
    "PolicyAgent",
    "ReinforceAgent",
    "ReplayAgent",
    "RolloutAgent",
    "TeamReplayAgent",
    "TeamRolloutAgent",
    "action_head",
]
