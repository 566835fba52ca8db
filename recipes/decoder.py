"""A small pre-norm decoder of bytes, with rotary positions and squared ReLUs."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

VOCABULARY = 256
_SHORT_CONTEXT = 256


class Decoder(nn.Module):
    """Maps bytes (batch, context) to the logits of each next one, (batch × context, 256).

    Every weight matrix in `blocks` is a linear layer of its own, and none has a bias.
    """

    cos: Tensor
    sin: Tensor

    def __init__(self, width: int, depth: int, context: int, head_width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, head_width) for _ in range(depth))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        nn.init.zeros_(self.head.weight)
        frequencies = 10_000 ** -(torch.arange(0, head_width, 2) / head_width)
        angles = torch.arange(context)[:, None] * frequencies
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, text: Tensor) -> Tensor:
        x = self.embedding(text)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits: Tensor = self.head(self.norm(x))
        return logits.flatten(0, 1)


class Block(nn.Module):
    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.attention_norm, self.feed_forward_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.key, self.value, self.output = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = attend(rotate(query, cos, sin), rotate(key, cos, sin), value)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        hidden = self.up(self.feed_forward_norm(x)).relu()
        return torch.add(x, self.down(hidden * hidden))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of a head's coordinates by its position's angle."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention. On a CPU and a short context, plain products beat the fused kernel."""
    context, head_width = query.shape[-2:]
    if not query.is_cpu or context > _SHORT_CONTEXT:
        return scaled_dot_product_attention(query, key, value, is_causal=True)
    positions = torch.arange(context)
    scores: Tensor = (query @ key.mT).float() * head_width**-0.5
    scores = scores.masked_fill(positions > positions[:, None], -torch.inf)
    return scores.softmax(-1).to(value.dtype) @ value
