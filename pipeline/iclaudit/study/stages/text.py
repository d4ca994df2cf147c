"""The text stage (Zhang, B.1.2): embed labelled sentences once, then train and shift each head."""

from pathlib import Path

import numpy as np

from iclaudit.study.runs.job import Workspace
from iclaudit.study.shift import embeddings
from iclaudit.study.stages import jobs
from iclaudit.study.tasks import sentences
from iclaudit.study.tasks.episodes import split_episodes
from iclaudit.study.training.early_stopping import train_head
from iclaudit.support import quiet

_EMBEDDINGS = "embeddings.npz"


def run_embed(space: Workspace) -> None:
    quiet.make_gpus_exact()
    job = jobs.Embed.parse(space.settings)
    texts, labels = sentences.balanced_sample(Path(job.path), job.sentences, job.seed)
    vectors = sentences.embed(texts, job.encoder, job.max_tokens, space.progress)
    np.savez(space.output / _EMBEDDINGS, vectors=vectors, labels=labels)


def run_head(space: Workspace) -> None:
    quiet.make_gpus_exact()
    job = jobs.TextHead.parse(space.settings)
    with np.load(space.inputs["embeddings"] / _EMBEDDINGS, allow_pickle=False) as saved:
        splits = split_episodes(
            saved["vectors"], saved["labels"], job.dimension, job.length, job.seed
        )
    head = train_head(splits, job.width, job.epochs, job.seed)
    space.progress()
    rows = embeddings.shift_curves(head, splits, job.radii, job.seed)
    space.table("text", [{"width": job.width, "seed": job.seed} | row for row in rows])
