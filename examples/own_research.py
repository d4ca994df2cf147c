"""Your own PyTorch model and attack, in one report with our attacks. Run it with Python."""

import subprocess
import sys
from pathlib import Path

import torch

CONFIG = """
models: {mine: {learner: "own_research:Attention"}}
attack: {kinds: label, k: 1, bound: 3, attacks: [paper, strong, "own_research:steepest_label"]}
"""


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sharpness = torch.nn.Parameter(torch.tensor(0.5))  # Or load your checkpoint here.

    def forward(self, x, y, query):  # [B, n, d], [B, n] and [B, d] to a prediction [B].
        distance = (x - query[:, None]).square().sum(2)
        return (torch.softmax(-self.sharpness * distance, 1) * y).sum(1)


def steepest_label(model, prompts, target, threat):
    prediction = model(prompts.x, prompts.y.requires_grad_(), prompts.query)
    (slope,) = torch.autograd.grad(prediction.sum(), prompts.y)
    row = slope.abs().argmax(1, keepdim=True)
    step = (target - prediction)[:, None] / slope.gather(1, row)
    return prompts.x, prompts.y.scatter_add(1, row, step.clamp(-threat.bound, threat.bound))


if __name__ == "__main__":
    run = Path("runs", "own_research").resolve()
    run.mkdir(parents=True, exist_ok=True)
    (run / "study.yaml").write_text(CONFIG)
    command = ["-m", "iclaudit", "run", f"--config={run / 'study.yaml'}", f"--workdir={run}"]
    sys.exit(subprocess.call([sys.executable, *command], cwd=Path(__file__).parent))
