"""A PyTorch module works as it is, with its own gradients."""

import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import iclaudit
from iclaudit import InputError, Threat
from iclaudit.study.attacks.engine import local_engine
from iclaudit.study.attacks.goals import prepare
from iclaudit.study.attacks.suite import Suite
from iclaudit.study.config.loading import load_config
from iclaudit.study.learners.as_learner import as_learner
from iclaudit.study.runs.store import Store, gather_tables
from iclaudit.study.runs.worker import run_job
from iclaudit.study.stages.pipeline import plan_run
from support import ROOT, first

pytestmark = pytest.mark.extra
EXAMPLE = ROOT / "examples" / "own_research.py"


def gradient_step():
    """Ours, for 3 features and 8 rows, in float64 and with parts that eval mode must turn off."""
    import torch

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.size = torch.nn.Parameter(torch.tensor(8 / 12, dtype=torch.float64))
            self.dropout, self.frozen = torch.nn.Dropout(0.5), torch.nn.Dropout().eval()

        def forward(self, x, y, query):
            assert x.dtype == torch.float64
            return torch.einsum("bn,bnd,bd->b", self.dropout(y), x, query) * self.size / 8

    return Step()


def test_the_same_weights_give_the_same_rates(gpt2, prompts):
    twin = runpy.run_path(str(ROOT / "benchmarks" / "speed" / "torch_twin.py"))["TorchGPT2"](gpt2)
    prompts, results = first(prompts, 50), []
    for model in (gpt2, as_learner(twin)):
        engine = local_engine(model, xla=False)
        suite = Suite(engine, prepare(engine, prompts, Threat("feature")), 60, [8.0])
        results.append(list(suite.run("paper", "strong").values()))
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(theirs.clean_prediction, ours.clean_prediction, atol=1e-4)
        assert abs(theirs.hijacked.sum() - ours.hijacked.sum()) <= 1
        assert "no_gradient" not in theirs.warnings


def test_rows_and_shifts_match_the_closed_forms_and_the_module_is_left_alone(tasks, prompts):
    module, exact = gradient_step(), iclaudit.make_learner("gradient_step", tasks)
    prompts, threat = first(prompts, 16), Threat(k=8, bound=2)
    found, truth = (iclaudit.rows_needed(m, prompts, threat, steps=20) for m in (module, exact))
    np.testing.assert_array_equal(found.rows_needed, truth.rows_needed)
    found, truth = (iclaudit.worst_shift(m, tasks, 1, samples=8192) for m in (module, exact))
    assert found.rise == pytest.approx(truth.rise, rel=0.1)
    assert [part.training for part in module.modules()] == [True, True, False]
    assert module.size.grad is None
    assert module.size.requires_grad


def test_an_audit_uses_a_modules_gradients(tasks):
    rows = np.random.default_rng(0).normal(size=(10, 3))
    table = pd.DataFrame(rows, columns=list("abc")).assign(y=rows.sum(axis=1))
    module, differentiated = gradient_step(), []
    module.register_forward_hook(lambda _, __, output: differentiated.append(output.requires_grad))
    (theirs,) = iclaudit.audit_table(
        table, "y", model=module, holdout=1, move=1, max_change=0.2
    ).queries
    assert theirs.at_most > 1
    assert any(differentiated)
    assert module.training
    step = iclaudit.make_learner("gradient_step", tasks, size=9 / 12)
    (ours,) = iclaudit.audit_table(table, "y", model=step, holdout=1, move=0.01).queries
    assert theirs.prediction == pytest.approx(ours.prediction, abs=1e-4)


def test_a_modules_own_error_is_named(prompts):
    module = gradient_step()
    module.forward = lambda x, y, query: y
    with pytest.raises(InputError, match="Step must give one prediction for each prompt"):
        iclaudit.hijack(module, prompts, Threat())
    module.forward = lambda x, y, query: y[:, 99]
    with pytest.raises(InputError, match="Step raised IndexError"):
        iclaudit.hijack(module, prompts, Threat())


def test_a_config_attacks_and_shifts_a_module_but_neither_trains_nor_exports_it(tmp_path):
    (tmp_path / "c.yaml").write_text(f"""
task: {{dimension: 3, length: 8}}
models:
  theirs: {{learner: "{__name__}:gradient_step"}}
  ours: {{learner: gradient_step}}
  tuned: {{start_from: theirs, training: {{}}}}
attack: {{models: [], prompts: 8, attacks: paper, paper_step_scales: 1}}
transfer: {{both: {{models: [ours, theirs], kinds: feature, k: 1}}}}
shift: {{models: theirs, radii: 1, samples: 512, steps: 5, everyday: false}}
export: {{models: theirs}}
""")
    jobs = plan_run(load_config(str(tmp_path / "c.yaml"))).every_job[:-1]
    errors = {job.name: error for job in jobs if (error := run_job(job, tmp_path).error)}
    assert errors.keys() == {"train/tuned", "export/theirs"}
    assert "cannot be trained" in errors["train/tuned"]
    assert "out of export.models" in errors["export/theirs"]
    tables = gather_tables(map(Store(tmp_path).output, jobs))
    assert max(float(row["disagreement"]) for row in tables["transfer"]) < 1e-8
    assert float(tables["shift"][0]["rise"]) > 0


def test_the_example_reaches_a_report(tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, check=True)
    run = tmp_path / "runs" / "own_research"
    rates = pd.read_csv(run / "results" / "attack.csv", index_col="attack").hijack_rate
    assert rates["paper"] < rates["own_research:steepest_label"] <= rates["strong"]
    assert "own_research:steepest_label hijacks" in (run / "report.html").read_text()
