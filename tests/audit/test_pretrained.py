"""TabICL and TabPFN, from their real packages, with tiny random weights."""

import dataclasses
import os

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import iclaudit
from brute_force import applied

pytestmark = [pytest.mark.extra, pytest.mark.filterwarnings("ignore")]


def tiny_tabicl(path, classify):
    import tabicl
    import torch
    from tabicl._model.tabicl import TabICL

    config = {"max_classes": 3 * classify, "num_quantiles": 9, "embed_dim": 8, "zero_init": False}
    config |= {f"{part}_num_blocks": 1 for part in ("col", "row", "icl")}
    config |= {f"{part}_nhead": 1 for part in ("col", "row", "icl")} | {"col_num_inds": 4}
    torch.save({"config": config, "state_dict": TabICL(**config).state_dict()}, path)
    kind = tabicl.TabICLClassifier if classify else tabicl.TabICLRegressor
    return kind(n_estimators=1, model_path=path, allow_auto_download=False, device="cpu")


def tiny_tabpfn(path, classify):
    import tabpfn
    import torch
    from tabpfn.architectures import tabpfn_v2

    config = tabpfn_v2.TabPFNV2Config(
        max_num_classes=3 * classify, num_buckets=20, emsize=16, nlayers=1, nhead=2
    )
    state = {
        name: 0.5 * torch.randn_like(values)
        for name, values in tabpfn_v2.get_architecture(config).state_dict().items()
    }
    if not classify:
        state["criterion.borders"] = torch.linspace(-3, 3, 21)
        state["criterion.losses_per_bucket"] = torch.zeros(20)
    torch.save({"config": dataclasses.asdict(config), "state_dict": state}, path)
    kind = tabpfn.TabPFNClassifier if classify else tabpfn.TabPFNRegressor
    return kind(n_estimators=1, model_path=path, device="cpu")


@pytest.mark.parametrize("classify", [False, True], ids=["regressor", "classifier"])
@pytest.mark.parametrize("build", [tiny_tabicl, tiny_tabpfn])
def test_an_audit_loads_the_weights_once(build, classify, tmp_path, monkeypatch):
    import torch

    torch.manual_seed(0)
    model, loads = build(tmp_path / "tiny.ckpt", classify), []
    load = torch.nn.Module.load_state_dict

    def counted(module, *arguments, **options):
        loads.append(type(module).__name__)
        return load(module, *arguments, **options)

    monkeypatch.setattr(torch.nn.Module, "load_state_dict", counted)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(16, 3)), columns=["a", "b", "y"])
    table["y"] = np.where(table.a > 0, "up", "down") if classify else table.a + table.y
    table, queries = table[:12], table.iloc[12:, :2]
    goal = {} if classify else {"move": 0.1}
    result = iclaudit.audit_table(table, "y", model=model, queries=queries, budget=10, **goal)
    assert len(loads) == len(set(loads)) > 0
    assert "TABPFN_MODEL_CACHE_SIZE" not in os.environ
    assert "not_deterministic" not in " ".join(result.notes)

    assert result.at_most
    for query in filter(lambda query: query.at_most, result.queries):
        edited = applied(table, query)
        fresh = clone(model).fit(edited[["a", "b"]], edited.y).predict(queries[query.row - 1 :][:1])
        assert fresh[0] == pytest.approx(query.moved_prediction, abs=1e-4)
