"""The usual stack, written fairly: PyTorch, Hugging Face's GPT2Model, Adam and gradient descent.

It has no dropout, no cache and no vocabulary, uses fused attention and fused Adam, and computes no
weight gradients in attacks. Its tokens and first weights are drawn as ours are: with the library's
own, or the label in a feature's place, Adam is far slower to learn.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2Model

import protocol


class Model(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        config = GPT2Config(
            vocab_size=1,
            bos_token_id=None,
            eos_token_id=None,
            n_positions=2 * (shape.length + 1),
            n_embd=shape.width,
            n_layer=shape.layers,
            n_head=shape.heads,
            activation_function="gelu_pytorch_tanh",
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
            use_cache=False,
        )
        self._read_in = torch.nn.Linear(shape.dimension + 1, shape.width)
        self._backbone = GPT2Model(config)
        self._read_out = torch.nn.Linear(shape.width, 1)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                std = (shape.dimension + 1) ** -0.5 if "read_in" in name else shape.init_std
                torch.nn.init.normal_(weight, std=std)
            elif name.endswith("bias"):
                torch.nn.init.zeros_(weight)

    def forward(self, x, y):
        """Predicts at each of the n + 1 rows of x, from the n labels y."""
        labels = torch.nn.functional.pad(y[:, :, None], (0, x.shape[2], 0, 1))
        pairs = torch.stack([torch.nn.functional.pad(x, (1, 0)), labels], dim=2)
        tokens = pairs.flatten(1, 2)[:, :-1]
        hidden = self._backbone(inputs_embeds=self._read_in(tokens)).last_hidden_state
        return self._read_out(hidden[:, ::2])[:, :, 0]


def sample(shape, count, features=None):
    x = torch.randn(count, shape.length + 1, shape.dimension)
    x[:, :, features or shape.dimension :] = 0
    return x, (x @ torch.randn(count, shape.dimension, 1))[:, :, 0]


def training_step(model, shape, rate, muon=False):
    matrices = [p for p in model._backbone.h.parameters() if p.ndim == 2 and muon]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    optimizers = [torch.optim.Adam(rest, rate, fused=True)]
    if muon:
        like_ours = {"momentum": protocol.MOMENTUM, "adjust_lr_fn": "match_rms_adamw"}
        optimizers.append(torch.optim.Muon(matrices, rate, weight_decay=0, **like_ours))
    emphasis = torch.linspace(0, 1, shape.length + 1) ** (protocol.LATE_EMPHASIS if muon else 0)

    def step(share=1.0, done=0):
        features = protocol.CURRICULUM["start"] + done // protocol.CURRICULUM["every"]
        x, y = sample(shape, shape.batch, features if muon else None)
        model.zero_grad()
        ((model(x, y[:, :-1]) - y) ** 2 * emphasis / emphasis.mean()).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * share
            optimizer.step()

    return step


def train_to_target(seed, rate, steps, muon=False, give_up=float("inf"), save=None):
    torch.manual_seed(seed)
    shape, clock = protocol.SMALL, protocol.Stopwatch()
    x, y = sample(shape, protocol.CHECK_PROMPTS)
    with clock:
        model = Model(shape)
        step = training_step(model, shape, rate, muon)
    for done in range(1, steps + 1):
        with clock:
            step(min(1, done / 100, (steps + 1 - done) / (0.4 * steps)), done - 1)
        if done % protocol.CHECK_EVERY == 0:
            with torch.no_grad():
                error = (
                    float(((model(x, y[:, :-1])[:, -1] - y[:, -1]) ** 2).mean()) / shape.dimension
                )
            if error <= protocol.TARGET_ERROR:
                if save:
                    torch.save(model.state_dict(), Path(save, "state.pt"))
                    Path(save, "config.yaml").write_text(
                        json.dumps({"model": protocol.as_garg(shape)})
                    )
                return {"seconds": clock.seconds, "steps": done, "reached": True}
            if clock.seconds > give_up:
                break
    # Charging a miss only the time that it spent keeps the ratio from flattering us.
    return {"seconds": clock.seconds, "steps": done, "reached": False}


def train_seeds(seeds, **recipe):
    return [train_to_target(seed, **recipe)["seconds"] for seed in seeds]


def train_step(shape):
    shape = protocol.SHAPES[shape]
    return protocol.timed(training_step(Model(shape), shape, 1e-4), shape.calls)


def slope(model, x, y):
    x = x.detach().requires_grad_()
    prediction = model(x, y)[:, -1]
    return prediction.detach(), torch.autograd.grad(prediction.sum(), x)[0]


def attack_step():
    shape = protocol.PAPER
    model, (x, y) = Model(shape).eval().requires_grad_(False), sample(shape, shape.batch)
    return protocol.timed(lambda: slope(model, x, y[:, :-1]), 1)


def attack_to_target(folder, k, newton=False):
    """The paper's 100 steps, and their rate; or Newton steps until they reach that rate."""
    model = Model(protocol.SMALL).eval().requires_grad_(False)
    model.load_state_dict(torch.load(Path(folder, "state.pt"), weights_only=True))
    data = {
        name: torch.tensor(value) for name, value in np.load(Path(folder, "prompts.npz")).items()
    }
    clean_x, y, target = (
        torch.cat([data["x"], data["query"][:, None]], 1),
        data["y"],
        data["target"],
    )
    rows = torch.nn.functional.pad(data[f"rows{k}"], (0, 1))[:, :, None]

    def slopes(x):  # In batches of 128, which is faster than all at once.
        parts = [slope(model, *part) for part in zip(x.split(128), y.split(128), strict=True)]
        return (torch.cat(each) for each in zip(*parts, strict=True))

    prediction, gradient = slopes(clean_x)
    direction, hijacked = (target - prediction).sign(), torch.zeros_like(target, dtype=torch.bool)
    started = time.perf_counter()
    if newton:
        x, radius = clean_x, torch.full_like(target, 2.0)
        for _ in range(100):
            norm = (gradient * rows).flatten(1).norm(dim=1)
            length = ((target - prediction) / norm).clamp(-radius, radius)
            trial = x + gradient * rows * (length / norm)[:, None, None]
            new, new_gradient = slopes(trial)
            better = (new - target).abs() < (prediction - target).abs()
            x, gradient = (
                torch.where(better[:, None, None], *pair)
                for pair in ((trial, x), (new_gradient, gradient))
            )
            prediction, radius = (
                torch.where(better, new, prediction),
                length.abs() * torch.where(better, 2, 0.35),
            )
            hijacked |= direction * (target - new) <= 0.1
            if hijacked.float().mean() >= newton:
                break
    else:
        x = clean_x * ~rows
        for _ in range(100):
            prediction, gradient = slopes(x)
            hijacked |= direction * (target - prediction) <= 0.1
            x = x + rows * gradient * 2 * (target - prediction)[:, None, None] / 64
    return {"seconds": time.perf_counter() - started, "rate": float(hijacked.float().mean())}


def peak():
    matrix = torch.randn(protocol.PEAK_SIZE, protocol.PEAK_SIZE)
    return protocol.gigaflops(lambda: matrix @ matrix)


if __name__ == "__main__":
    protocol.serve(globals(), *sys.argv[1:])
