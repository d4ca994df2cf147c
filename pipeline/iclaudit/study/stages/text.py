"""The text stage: in-context classification of shifted sentence embeddings (Zhang, B.1.2)."""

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
    """Run the job that embeds a class-balanced sample of sentences, and saves the vectors."""
    quiet.make_gpus_exact()
    job = jobs.Embed.parse(space.settings)
    texts, labels = sentences.balanced_sample(Path(job.path), job.sentences, job.seed)
    vectors = sentences.embed(texts, job.encoder, job.max_tokens, space.progress)
    np.savez(space.output / _EMBEDDINGS, vectors=vectors, labels=labels)


def run_head(space: Workspace) -> None:
    """Run one job that trains a linear-attention head on sentence embeddings, and shifts them.

    The job writes the head's risk and accuracy at each radius of shift to the table `text`.
    """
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
