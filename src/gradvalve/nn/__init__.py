"""torch.nn's recurrent layers, with rules that act on the gradient at every timestep."""

from gradvalve.nn.cells import GRUCell, LSTMCell, RNNCell
from gradvalve.nn.conversion import convert
from gradvalve.nn.layers import GRU, LSTM, RNN
from gradvalve.nn.recording import Trace

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "Trace", "convert"]
