import itertools
import sys

import numpy as np
import pandas as pd
import pytest

import iclaudit
from iclaudit.study.shift.embeddings import shift_curves
from iclaudit.study.tasks import sentences
from iclaudit.study.tasks.episodes import split_episodes
from iclaudit.study.training.early_stopping import train_head
from support import command

THINGS = ("film", "plot", "cast", "score", "ending", "script", "camera", "pace", "scene", "story")
WORDS = {0: ("dull", "weak", "poor"), 1: ("fine", "lovely", "great")}
ROWS = [
    (f"the {thing} , i think , is {word}", label)
    for label in WORDS
    for thing, word in itertools.product(THINGS, WORDS[label])
]


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{text}\t{label}\n" for text, label in ROWS),
        "Reviews\n\nsentence\tlabel\r\n"
        + "".join(f"{text}\t{label}\r\n\r\n" for text, label in ROWS),
        "\ufefflabel,text\n"
        + "".join(f'{("NEG", "pos")[label]},"{text}"\n' for text, label in ROWS),
    ],
    ids=["plain", "titled", "csv"],
)
def test_labelled_text_reads_the_same_in_each_form(text, tmp_path):
    (tmp_path / "t").write_bytes(text.encode())
    texts, labels = sentences.read_sentences(tmp_path / "t")
    assert list(zip(texts, labels, strict=True)) == [(text, 2 * label - 1) for text, label in ROWS]


def test_a_third_label_is_refused(tmp_path):
    (tmp_path / "t").write_text(
        "".join(f"{text}\t{label}\n" for text, label in [*ROWS, ("so so", 2)])
    )
    with pytest.raises(iclaudit.InputError, match="data row 61: the label '2'"):
        sentences.read_sentences(tmp_path / "t")


def test_without_the_extra_it_says_how_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(iclaudit.InputError, match=r"pip install \".\[text\]\""):
        sentences.embed(["a"], "any", 8, print)


def test_a_head_reads_its_context_and_the_worst_direction_beats_random_ones():
    labels = np.tile(np.float32([-1, 1]), 200)
    vectors = np.random.default_rng(0).normal(size=(400, 30)).astype(np.float32) + labels[:, None]
    splits = split_episodes(vectors, labels, 6, 8, seed=0)
    assert abs(np.mean(iclaudit.sample_prompts(splits.test, 2000).label)) < 0.1
    curves = pd.DataFrame(shift_curves(train_head(splits, 4, 20, 0), splits, [0, 5], 0)).set_index(
        ["radius", "direction"]
    )
    assert curves.accuracy[0, "random"] > 0.9
    assert curves.risk[5, "worst"] > curves.risk[5, "random"] > curves.risk[0, "random"]


@pytest.mark.extra
def test_the_sst2_config_runs_on_a_tiny_encoder_and_caches_its_embeddings(tmp_path):
    import keras_hub

    vocabulary = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *sorted({word for text, _ in ROWS for word in text.split()}),
    ]
    keras_hub.models.BertTokenizer(vocabulary, lowercase=True).save_to_preset(tmp_path / "bert")
    keras_hub.models.BertBackbone(len(vocabulary), 1, 2, 8, 16).save_to_preset(tmp_path / "bert")
    (tmp_path / "t.tsv").write_text("".join(f"{text}\t{label}\n" for text, label in ROWS))
    settings = (
        "{path: t.tsv, encoder: ./bert, sentences: 60, length: 4, dimension: 4, widths: 4, "
        "seeds: 0, epochs: 2, radii: [0, 1]}"
    )
    command("run", "--config=sst2", f"--set=text={settings}", cwd=tmp_path)
    assert len(pd.read_csv(tmp_path / "runs" / "sst2" / "results" / "text.csv")) == 4
    again = command(
        "run",
        "--config=sst2",
        f"--set=text={settings}",
        "--set=text.widths=8",
        "--dry_run",
        cwd=tmp_path,
    )
    assert "done   text/embed" in again.stdout
