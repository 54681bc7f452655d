"""Networks, as `head(encoder(observation))`, with their target copies and optimisers."""

from drl.nets.actor_critic import ActorCriticNetwork
from drl.nets.encoders import MLP, ConvEncoder, Encoder, Flatten, OneHot, he_initialise, orthogonally_initialise
from drl.nets.grids import Grids
from drl.nets.linear import LinearValues
from drl.nets.moments import RunningMoments
from drl.nets.optimizers import SGD, Adam, CentredRMSProp, Optimizer, RAdam, RMSProp
from drl.nets.q_network import QNetwork
from drl.nets.target import TargetNetwork

__all__ = [
    "MLP",
    "SGD",
    "ActorCriticNetwork",
    "Adam",
    "CentredRMSProp",
    "ConvEncoder",
    "Encoder",
    "Flatten",
    "Grids",
    "LinearValues",
    "OneHot",
    "Optimizer",
    "QNetwork",
    "RAdam",
    "RMSProp",
    "RunningMoments",
    "TargetNetwork",
    "he_initialise",
    "orthogonally_initialise",
]
