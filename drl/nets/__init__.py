"""Networks, as `head(encoder(observation))`, with their target copies and optimisers."""

from drl.nets.actor_critic import ActorCriticNetwork
from drl.nets.encoders.basic import MLP, ConvEncoder, Encoder, Flatten, OneHot, he_initialise, orthogonally_initialise
from drl.nets.encoders.egocentric import EgocentricEncoder
from drl.nets.encoders.grids import Grids
from drl.nets.encoders.impala import ImpalaEncoder
from drl.nets.linear import LinearValues
from drl.nets.moments import RunningMoments
from drl.nets.noise import make_noisy
from drl.nets.optimizers import SGD, Adam, AdamW, CentredRMSProp, Optimizer, RAdam, RMSProp
from drl.nets.policy_network import PolicyNetwork
from drl.nets.q_heads import CategoricalHead, HistogramHead, ImplicitHead, QuantileHead, ScalarHead
from drl.nets.q_network import QNetwork, ValueNetwork
from drl.nets.recurrent import Memory, Recurrent
from drl.nets.target import TargetNetwork
from drl.nets.twin_critics import TwinCriticNetwork, TwinCritics

__all__ = [
    "MLP",
    "SGD",
    "ActorCriticNetwork",
    "Adam",
    "AdamW",
    "CategoricalHead",
    "CentredRMSProp",
    "ConvEncoder",
    "EgocentricEncoder",
    "Encoder",
    "Flatten",
    "Grids",
    "HistogramHead",
    "ImpalaEncoder",
    "ImplicitHead",
    "LinearValues",
    "Memory",
    "OneHot",
    "Optimizer",
    "PolicyNetwork",
    "QNetwork",
    "QuantileHead",
    "RAdam",
    "RMSProp",
    "Recurrent",
    "RunningMoments",
    "ScalarHead",
    "TargetNetwork",
    "TwinCriticNetwork",
    "TwinCritics",
    "ValueNetwork",
    "he_initialise",
    "make_noisy",
    "orthogonally_initialise",
]
