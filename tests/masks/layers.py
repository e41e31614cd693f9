"""Every differentiable layer and loss of torch.nn, with padding that is NaN in one run and finite in the other."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations

import gradvalve as gv

ACTIVATIONS = """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6
SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Dropout AlphaDropout Dropout1d"""


class Wrapped(nn.Module):
    def __init__(self, layer, run):
        super().__init__()
        self.layer, self.run = layer, run

    def forward(self, x):
        return self.run(self.layer, x)


def first(layer):
    return Wrapped(layer, lambda layer, x: layer(x)[0])


def attend(backend, **options):
    def run(layer, x):
        query, key, value = torch.unflatten(layer(x), -1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        if options.get("enable_gqa"):
            key, value = key[:, :1], value[:, :1]
        # A GPU's flash attention takes only 16 bits.
        with sdpa_kernel(backend if x.is_cpu else [backend, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return F.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2)

    return Wrapped(nn.Linear(4, 12), run)


def look_up(layer, x):
    return layer(torch.arange(x[..., 0].numel()).view(x.shape[:-1]) % 5) * x


SEQUENCE, IMAGE, VOLUME = (3, 4, 4), (3, 4, 4, 4), (3, 4, 4, 4, 4)

# These treat each position by itself, or look only at earlier ones: the end of a sequence can be padding.
BY_POSITION = {name: getattr(nn, name) for name in ACTIVATIONS.split()} | {
    "RReLU": lambda: nn.RReLU().eval(),
    "Threshold": lambda: nn.Threshold(0.1, 2.0),
    "ReLU in place": lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)),
    "Softmax": lambda: nn.Softmax(-1),
    "Softmin": lambda: nn.Softmin(-1),
    "LogSoftmax": lambda: nn.LogSoftmax(-1),
    "Linear": lambda: nn.Linear(4, 3),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 3)),
    "Bilinear": lambda: Wrapped(nn.Bilinear(4, 4, 2), lambda layer, x: layer(x, x.tanh())),
    "LayerNorm": lambda: nn.LayerNorm(4),
    "RMSNorm": lambda: nn.RMSNorm(4),
    "Embedding": lambda: Wrapped(nn.Embedding(5, 4, padding_idx=0), look_up),
    "causal Conv1d": lambda: Wrapped(nn.Conv1d(4, 2, 2), lambda layer, x: layer(F.pad(x.mT, (1, 0))).mT),
    "BatchNorm1d over time": lambda: Wrapped(nn.BatchNorm1d(4).eval(), lambda layer, x: layer(x.mT).mT),
    "RNN": lambda: first(nn.RNN(4, 3, 2, batch_first=True)),
    "RNN with relu": lambda: first(nn.RNN(4, 3, nonlinearity="relu", batch_first=True)),
    "GRU": lambda: first(nn.GRU(4, 3, 2, batch_first=True)),
    "LSTM": lambda: first(nn.LSTM(4, 3, 2, batch_first=True)),
    "clipped RNN": lambda: first(gv.nn.RNN(4, 3, 2, batch_first=True, gate_grad=gv.ClipValue(0.1))),
    "clipped GRU": lambda: first(gv.nn.GRU(4, 3, 2, batch_first=True, state_grad=gv.ClipNorm(0.1, dim=-1))),
    "clipped LSTM": lambda: first(gv.nn.LSTM(4, 3, 2, batch_first=True, gate_grad=gv.ClipValue(0.1))),
    "clipped LSTM with projection": lambda: first(
        gv.nn.LSTM(4, 3, proj_size=2, batch_first=True, state_grad=gv.ClipNorm(0.1))
    ),
    "unclipped LSTM": lambda: first(gv.nn.LSTM(4, 3, batch_first=True)),
    "LSTM without bias": lambda: first(nn.LSTM(4, 3, bias=False, batch_first=True)),
    "LSTM with projection": lambda: first(nn.LSTM(4, 3, proj_size=2, batch_first=True)),
}

# These mix the positions of a sample: a whole sample can be padding.
BY_SAMPLE = {
    "bidirectional LSTM": (lambda: first(nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)), SEQUENCE),
    "bidirectional GRU": (lambda: first(nn.GRU(4, 3, batch_first=True, bidirectional=True)), SEQUENCE),
    "final LSTM state": (
        lambda: Wrapped(nn.LSTM(4, 3, batch_first=True), lambda f, x: f(x)[1][1][0]),
        SEQUENCE,
    ),
    "clipped bidirectional LSTM": (
        lambda: first(gv.nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True, gate_grad=gv.ClipNorm(0.1))),
        SEQUENCE,
    ),
    "clipped LSTMCell": (
        lambda: Wrapped(gv.nn.LSTMCell(4, 4, gate_grad=gv.ClipValue(0.1)), lambda f, x: f(x, (x, x))[0]),
        (3, 4),
    ),
    "RNNCell": (lambda: Wrapped(nn.RNNCell(4, 4), lambda f, x: f(x, x)), (3, 4)),
    "GRUCell": (lambda: Wrapped(nn.GRUCell(4, 4), lambda f, x: f(x, x)), (3, 4)),
    "LSTMCell": (lambda: Wrapped(nn.LSTMCell(4, 4), lambda f, x: f(x, (x, x))[0]), (3, 4)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "LayerNorm over two dimensions": (lambda: nn.LayerNorm((4, 4)), IMAGE),
    "LocalResponseNorm": (lambda: nn.LocalResponseNorm(2), IMAGE),
    "grouped Conv2d": (lambda: nn.Conv2d(4, 4, 3, 2, 2, 2, groups=2, padding_mode="circular"), IMAGE),
    "PixelShuffle": (lambda: nn.PixelShuffle(2), IMAGE),
    "PixelUnshuffle": (lambda: nn.PixelUnshuffle(2), IMAGE),
    "ChannelShuffle": (lambda: nn.ChannelShuffle(2), IMAGE),
    "Unfold and Fold": (lambda: nn.Sequential(nn.Unfold(2), nn.Fold(4, 2)), IMAGE),
    "bilinear Upsample": (lambda: nn.Upsample(7, mode="bilinear"), IMAGE),
    "bicubic Upsample": (lambda: nn.Upsample(7, mode="bicubic"), IMAGE),
    "FractionalMaxPool2d": (lambda: nn.FractionalMaxPool2d(2, 2), IMAGE),
    "MaxUnpool2d": (
        lambda: Wrapped(nn.MaxPool2d(2, return_indices=True), lambda f, x: F.max_unpool2d(*f(x), 2)),
        IMAGE,
    ),
    "EmbeddingBag": (
        lambda: Wrapped(
            nn.EmbeddingBag(4, 2, mode="sum"), lambda f, x: f(torch.arange(4).expand(3, 4), None, x)
        ),
        (3, 4),
    ),
    "MultiheadAttention": (
        lambda: Wrapped(nn.MultiheadAttention(4, 2, batch_first=True), lambda f, x: f(x, x, x)[0]),
        SEQUENCE,
    ),
    "TransformerEncoderLayer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), SEQUENCE),
    "TransformerDecoderLayer": (
        lambda: Wrapped(
            nn.TransformerDecoderLayer(4, 2, 8, 0.0, batch_first=True), lambda f, x: f(x, x[:, :3])
        ),
        SEQUENCE,
    ),
}
for backend in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
    for options in ({}, {"is_causal": True}, {"enable_gqa": True}):
        BY_SAMPLE[f"{backend.name} attention {options}"] = (
            lambda b=backend, o=options: attend(b, **o),
            SEQUENCE,
        )
for rank, shape in enumerate((SEQUENCE, IMAGE, VOLUME), 1):
    for family, arguments in {
        "Conv": (4, 2, 2),
        "ConvTranspose": (4, 2, 3, 2),
        "InstanceNorm": (4, 1e-5, 0.1, True),
        "LPPool": (2, 2),
        **dict.fromkeys(("MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"), (2,)),
        **dict.fromkeys(("ReflectionPad", "ReplicationPad", "CircularPad", "ZeroPad"), (1,)),
    }.items():
        BY_SAMPLE[f"{family}{rank}d"] = (lambda n=f"{family}{rank}d", a=arguments: getattr(nn, n)(*a), shape)
    BY_SAMPLE[f"BatchNorm{rank}d"] = (lambda rank=rank: getattr(nn, f"BatchNorm{rank}d")(4).eval(), shape)


def signs(x):
    return x.new_tensor([1, -1, 1, 1])


def classes(x):
    return torch.tensor([0, 3, 1])


LOSSES = {
    **dict.fromkeys(("L1", "MSE", "Huber", "SmoothL1", "PoissonNLL"), lambda x: (x, torch.ones_like(x))),
    **dict.fromkeys(
        ("BCEWithLogits", "MultiLabelSoftMargin", "KLDiv"), lambda x: (x, torch.full_like(x, 0.25))
    ),
    **dict.fromkeys(("SoftMargin", "HingeEmbedding"), lambda x: (x, signs(x).expand_as(x))),
    **dict.fromkeys(("CrossEntropy", "NLL", "MultiMargin"), lambda x: (x, classes(x))),
    "MultiLabelMargin": lambda x: (x, torch.tensor([[3, 0, -1, 1]] * 3)),
    "GaussianNLL": lambda x: (x, torch.ones_like(x), x.exp()),
    "MarginRanking": lambda x: (x, x.tanh(), signs(x).expand_as(x)),
    "CosineEmbedding": lambda x: (x, x.cos(), signs(x)[:3]),
    "TripletMargin": lambda x: (x, x.cos(), x.sin()),
    "CTC": lambda x: (x.log_softmax(-1).expand(3, 3, 4), torch.tensor([[1, 2]] * 3), (3, 3, 3), (2, 2, 1)),
}
for name, arguments in LOSSES.items():
    BY_SAMPLE[f"{name}Loss"] = (
        lambda n=name, a=arguments: Wrapped(getattr(nn, f"{n}Loss")(reduction="none"), lambda f, x: f(*a(x))),
        (3, 4),
    )


def run(make_layer, shape, padded, padding, wrap, dtype, *, dropped=None, compile=lambda model: model):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), make_layer()).to(dtype)
    x = torch.randn(shape, dtype=dtype)
    x[padded] = padding
    y = compile(model)(x.requires_grad_())
    real = torch.ones(shape[: len(padded)], dtype=torch.bool)
    real[dropped or padded] = False
    return torch.autograd.grad(wrap(y[real].sin().sum()), [x, *model.parameters()])
