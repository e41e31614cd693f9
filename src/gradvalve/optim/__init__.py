"""Rules at an optimizer, and optimizers made of rules."""

from gradvalve.optim.chain import Chain
from gradvalve.optim.steps import LR, Adam, Lion, Momentum, RMSprop, Step, WeightDecay

__all__ = ["LR", "Adam", "Chain", "Lion", "Momentum", "RMSprop", "Step", "WeightDecay"]
