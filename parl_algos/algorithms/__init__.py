"""Losses and updates: one short class for each algorithm."""

import parl_algos.ops.backend  # noqa: F401
from parl_algos.algorithms.a2c import A2C
from parl_algos.algorithms.base import ReplayAlgorithm, RolloutAlgorithm, Update
from parl_algos.algorithms.batch import RolloutBatch
from parl_algos.algorithms.bc import BC
from parl_algos.algorithms.cql import CQL
from parl_algos.algorithms.crossq import CrossQ
from parl_algos.algorithms.ddpg import DDPG
from parl_algos.algorithms.dqn import DDQN, DQN
from parl_algos.algorithms.impala import IMPALA
from parl_algos.algorithms.iql import IQL
from parl_algos.algorithms.maddpg import MADDPG, TeamMADDPG
from parl_algos.algorithms.mappo import MAPPO
from parl_algos.algorithms.oac import OAC
from parl_algos.algorithms.off_policy import OffPolicyAlgorithm
from parl_algos.algorithms.policy_gradient import PolicyGradient
from parl_algos.algorithms.ppo import PPO
from parl_algos.algorithms.qmix import QMIX, TeamQMIX
from parl_algos.algorithms.qrdqn import QRDQN
from parl_algos.algorithms.sac import SAC
from parl_algos.algorithms.sac_discrete import DiscreteSAC
from parl_algos.algorithms.td3 import TD3
from parl_algos.algorithms.td7 import TD7
from parl_algos.algorithms.tqc import TQC

__all__ = [
    "A2C",
    "BC",
    "CQL",
    "DDPG",
    "DDQN",
    "DQN",
    "IMPALA",
    "IQL",
    "MADDPG",
    "MAPPO",
    "OAC",
    "PPO",
    "QMIX",
    "QRDQN",
    "SAC",
    "TD3",
    "TD7",
    "TQC",
    "CrossQ",
    "DiscreteSAC",
    "OffPolicyAlgorithm",
    "PolicyGradient",
    "ReplayAlgorithm",
    "RolloutAlgorithm",
    "RolloutBatch",
    "TeamMADDPG",
    "TeamQMIX",
    "Update",
]
