"""Built-in networks, and the tuned layers that they are made of."""

import parl_algos.ops.backend  # noqa: F401
from parl_algos.models.action_value import ActorValueQCritic
from parl_algos.models.actor_critic import ActorCritic
from parl_algos.models.actor_q import ActorQCritic, EmbeddingActorQCritic
from parl_algos.models.atari import NatureCNN
from parl_algos.models.board import BoardEncoder
from parl_algos.models.content_memory import ContentMemory
from parl_algos.models.encoder import ObservationEncoder
from parl_algos.models.mlp import MLP
from parl_algos.models.q_network import QNetwork
from parl_algos.models.recurrent import RecurrentActorCritic, RecurrentNetwork
from parl_algos.models.renormalized import RenormalizedActorQCritic
from parl_algos.models.team import TeamActorCritic, TeamActorQCritic, TeamQNetwork

__all__ = [
    "MLP",
    "ActorCritic",
    "ActorQCritic",
    "ActorValueQCritic",
    "BoardEncoder",
    "ContentMemory",
    "EmbeddingActorQCritic",
    "NatureCNN",
    "ObservationEncoder",
    "QNetwork",
    "RecurrentActorCritic",
    "RecurrentNetwork",
    "RenormalizedActorQCritic",
    "TeamActorCritic",
    "TeamActorQCritic",
    "TeamQNetwork",
]
