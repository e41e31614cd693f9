"""Rules at an optimizer, and optimizers made of rules."""

from gradvalve.optim.chain import Chain
from gradvalve.optim.muon import Muon
from gradvalve.optim.route import Route
from gradvalve.optim.steps import LR, Adam, Lion, Momentum, RMSprop, Step, WeightDecay

__all__ = ["LR", "Adam", "Chain", "Lion", "Momentum", "Muon", "RMSprop", "Route", "Step", "WeightDecay"]
