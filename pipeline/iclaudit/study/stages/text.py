"""The text stage (Zhang, B.1.2): embed labelled sentences once, then train and shift each head."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from iclaudit.study.config.run import Config
from iclaudit.study.runs.job import Context, Job
from iclaudit.study.stages import works
from iclaudit.support import quiet
from iclaudit.support.errors import InputError

_EMBEDDINGS = "embeddings.npz"


def plan(config: Config, _: Sequence[Job]) -> list[Job]:
    if (text := config.text) is None:
        return []
    if text.path is None or not Path(text.path).is_file():
        missing = f", but {text.path} is none" if text.path else ""
        raise InputError(
            f"text.path must name a file of labelled sentences{missing}. Pass --set=text.path=FILE."
        )
    with Path(text.path).open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    reading = text.model_dump(mode="json", include={"path", "encoder", "sentences", "max_tokens"})
    embed = Job("text/embed", works.EMBED, reading | {"seed": config.seed}, sources=[content])
    shared = text.model_dump(mode="json", include={"dimension", "length", "epochs", "radii"})
    return [
        Job(
            f"text/width{width}-seed{seed}",
            works.TEXT_HEAD,
            shared | {"width": width, "seed": seed},
            {"embeddings": embed},
            columns={"task": Path(text.path).name},
        )
        for width in text.widths
        for seed in text.seeds
    ]


def run_embed(context: Context) -> None:
    import numpy as np

    from iclaudit.study.tasks import sentences

    quiet.make_gpus_exact()
    settings = context.settings
    texts, labels = sentences.balanced_sample(
        Path(settings["path"]), settings["sentences"], settings["seed"]
    )
    vectors = sentences.embed(texts, settings["encoder"], settings["max_tokens"], context.progress)
    np.savez(context.output / _EMBEDDINGS, vectors=vectors, labels=labels)


def run_head(context: Context) -> None:
    import numpy as np

    from iclaudit.study.shift import embeddings
    from iclaudit.study.tasks.episodes import split_episodes
    from iclaudit.study.training.early_stopping import train_head

    quiet.make_gpus_exact()
    settings, seed = context.settings, context.settings["seed"]
    with np.load(context.inputs["embeddings"] / _EMBEDDINGS, allow_pickle=False) as archive:
        splits = split_episodes(
            archive["vectors"], archive["labels"], settings["dimension"], settings["length"], seed
        )
    head = train_head(splits, settings["width"], settings["epochs"], seed)
    context.progress()
    rows = embeddings.shift_curves(head, splits, settings["radii"], seed)
    context.table("text", [{"width": settings["width"], "seed": seed} | row for row in rows])
