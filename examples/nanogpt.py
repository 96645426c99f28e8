"""mHC in a model of your own. Each line that differs from a plain GPT ends in `# mHC`.

python examples/nanogpt.py
"""

import torch
from torch import nn
from torch.nn import functional

from mhc_training import parameter_groups  # mHC
from modeling_mhc import HyperConnection, collapse_streams, expand_streams  # mHC


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, heads, index):  # mHC
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), Attention(width, heads))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.attn_hc = HyperConnection(width, 2 * index)  # mHC
        self.ffn_hc = HyperConnection(width, 2 * index + 1)  # mHC

    def forward(self, x):
        x = self.attn_hc(x, self.attention)  # Was x + self.attention(x).  # mHC
        return self.ffn_hc(x, self.mlp)  # Was x + self.mlp(x).  # mHC


class GPT(nn.Module):
    def __init__(self, vocabulary=256, context=32, width=64, heads=4, layers=2):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, index) for index in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        x = collapse_streams(self.blocks(expand_streams(x)))  # mHC
        return self.head(x)


def train(model, text, steps=40):
    windows = torch.tensor(list(text.encode())).unfold(0, 33, 1)
    optimizer = torch.optim.AdamW(parameter_groups(model, weight_decay=0.1), lr=3e-3)  # mHC
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (8,))]
        loss = functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    print(f"Loss: {train(GPT(), 'Four streams run where one ran before. ' * 20):.2f}")
