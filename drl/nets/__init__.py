"""Networks, as `head(encoder(observation))`, with their target copies and optimisers."""

from drl.nets.actor_critic import ActorCriticNetwork
from drl.nets.egocentric import EgocentricEncoder
from drl.nets.encoders import MLP, ConvEncoder, Encoder, Flatten, OneHot, he_initialise, orthogonally_initialise
from drl.nets.grids import Grids
from drl.nets.impala import ImpalaEncoder
from drl.nets.linear import LinearValues
from drl.nets.moments import RunningMoments
from drl.nets.noise import make_noisy
from drl.nets.optimizers import SGD, Adam, CentredRMSProp, Optimizer, RAdam, RMSProp
from drl.nets.q_heads import CategoricalHead, ImplicitHead, QuantileHead, ScalarHead
from drl.nets.q_network import QNetwork
from drl.nets.target import TargetNetwork

__all__ = [
    "MLP",
    "SGD",
    "ActorCriticNetwork",
    "Adam",
    "CategoricalHead",
    "CentredRMSProp",
    "ConvEncoder",
    "EgocentricEncoder",
    "Encoder",
    "Flatten",
    "Grids",
    "ImpalaEncoder",
    "ImplicitHead",
    "LinearValues",
    "OneHot",
    "Optimizer",
    "QNetwork",
    "QuantileHead",
    "RAdam",
    "RMSProp",
    "RunningMoments",
    "ScalarHead",
    "TargetNetwork",
    "he_initialise",
    "make_noisy",
    "orthogonally_initialise",
]
