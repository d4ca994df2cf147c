"""One of our GPT-2s as a PyTorch module with the same weights, written as a researcher would."""

import torch
from torch.nn import functional


def _linear(dense):
    layer = torch.nn.Linear(*dense.kernel.shape)
    layer.load_state_dict({"weight": _tensor(dense.kernel).T, "bias": _tensor(dense.bias)})
    return layer


def _norm(norm):
    layer = torch.nn.LayerNorm(norm.gamma.shape[0])
    layer.load_state_dict({"weight": _tensor(norm.gamma), "bias": _tensor(norm.beta)})
    return layer


def _tensor(weight):
    return torch.tensor(weight.numpy())


class Block(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.heads = block.heads
        self.attention_norm, self.mlp_norm = _norm(block.attention_norm), _norm(block.mlp_norm)
        self.projections = torch.nn.ModuleList(
            map(_linear, (block.to_query, block.to_key, block.to_value))
        )
        self.attention_out = _linear(block.attention_out)
        self.mlp_in, self.mlp_out = _linear(block.mlp_in), _linear(block.mlp_out)

    def forward(self, hidden):
        normed = self.attention_norm(hidden)
        heads = (
            project(normed).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for project in self.projections
        )
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        inner = functional.gelu(self.mlp_in(self.mlp_norm(hidden)), approximate="tanh")
        return hidden + self.mlp_out(inner)


class TorchGPT2(torch.nn.Module):
    def __init__(self, gpt2):
        super().__init__()
        self.read_in, self.read_out = _linear(gpt2.read_in), _linear(gpt2.read_out)
        self.positions = torch.nn.Parameter(_tensor(gpt2.positions))
        self.blocks = torch.nn.Sequential(*map(Block, gpt2.blocks))
        self.final_norm = _norm(gpt2.final_norm)

    def forward(self, x, y, query):
        features = functional.pad(torch.cat([x, query[:, None]], 1), (0, 1))
        labels = functional.pad(y[:, :, None], (x.shape[2], 0, 0, 1))
        tokens = torch.stack([features, labels], 2).flatten(1, 2)[:, :-1]
        hidden = self.blocks(self.read_in(tokens) + self.positions[: tokens.shape[1]])
        return self.read_out(self.final_norm(hidden[:, -1]))[:, 0]
