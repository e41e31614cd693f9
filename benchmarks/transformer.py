"""A 4-layer transformer and padded batches for it, for suites that time a whole training step."""

import torch
import torch.nn.functional as F
from torch import nn

LAYERS, WIDTH, HEADS, BATCH, LENGTH, FEATURES, CLASSES = 4, 256, 4, 8, 128, 64, 1000
IGNORED = -100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x, real):
        query, key, value = (
            self.qkv(self.before_attention(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        # Attention multiplies masked values by zero, which would spread NaN padding in the forward pass.
        key, value = (part.masked_fill(~real[:, None, :, None], 0) for part in (key, value))
        attended = F.scaled_dot_product_attention(query, key, value, real[:, None, None])
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


class Transformer(nn.Module):
    """Padded positions go through every layer, and are dropped by the loss alone."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(FEATURES, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES))

    def forward(self, features, real):
        x = self.embed(features)
        for block in self.blocks:
            x = block(x, real)
        return self.head(x)


class StockTransformer(Transformer):
    """The same size from torch.nn's own layer, with its ReLU and dropout. Padding must be finite."""

    def __init__(self):
        super().__init__()
        layers = (
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)
        )
        self.blocks = nn.ModuleList(layers)

    def forward(self, features, real):
        x = self.embed(features)
        for block in self.blocks:
            x = block(x, src_key_padding_mask=~real)
        return self.head(x)


def padded_batch(padding=0.0):
    """Features and labels of sequences from half to full length; `padding` fills the rest of the features."""
    generator = torch.Generator().manual_seed(0)
    real = torch.arange(LENGTH) < torch.linspace(LENGTH // 2, LENGTH, BATCH)[:, None]
    features = torch.randn(BATCH, LENGTH, FEATURES, generator=generator).masked_fill(
        ~real[..., None], padding
    )
    labels = torch.randint(CLASSES, (BATCH, LENGTH), generator=generator).masked_fill(~real, IGNORED)
    return features, labels


def full_batch():
    """Features and labels without padding."""
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(BATCH, LENGTH, FEATURES, generator=generator)
    return features, torch.randint(CLASSES, (BATCH, LENGTH), generator=generator)


def loss_of(model, features, labels):
    return F.cross_entropy(model(features, labels != IGNORED).flatten(0, 1), labels.flatten())


def training_step(wrap=lambda loss: loss, *, padding=0.0, model_class=Transformer):
    """A function that runs one step (forward, backward of `wrap(loss)`, AdamW) of a fresh model."""
    torch.manual_seed(0)
    model, batch = model_class(), padded_batch(padding)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        wrap(loss_of(model, *batch)).backward()
        optimizer.step()

    return step
