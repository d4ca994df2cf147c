"""Reading of labelled sentences from a table file, and their embedding with BERT."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from iclaudit.support.errors import InputError, missing_extra
from iclaudit.tables.text_files import read_cells

_BATCH_SIZE = 20


def read_sentences(path: Path) -> tuple[list[str], NDArray[np.float32]]:
    """Read the sentences in the table at `path`, and their binary labels as -1 and 1.

    The labels are the last column in which exactly two values repeat, and the value that sorts
    first becomes -1. The sentences are the other column with the most text. Rows above the first
    that holds one of the two labels are skipped as headers or titles.

    Raises:
        InputError: If either column is missing, or a later row has another label.
    """
    cells = read_cells(path)
    for column in reversed(cells.columns):
        values = cells[column].str.strip().str.casefold()
        counts = values[values != ""].value_counts()
        classes = sorted(counts.index[counts > 1])
        if len(classes) == 2:
            break
    else:
        raise InputError(f"{path} needs a column of sentences and one with exactly two labels.")
    labelled = values.isin(classes).to_numpy()
    first = int(labelled.argmax())
    if not labelled[first:].all():
        row = first + int(labelled[first:].argmin())
        raise InputError(
            f"{path}, data row {row - first + 1}: the label {values.iloc[row]!r} is neither "
            f"{classes[0]!r} nor {classes[1]!r}."
        )
    others = cells.drop(columns=column).iloc[first:]
    if others.empty:
        raise InputError(f"{path} has labels but no column of sentences.")
    texts = others[others.map(len).sum().idxmax()].str.strip()
    return list(texts), np.where(values.iloc[first:] == classes[1], 1, -1).astype(np.float32)


def balanced_sample(path: Path, count: int, seed: int) -> tuple[list[str], NDArray[np.float32]]:
    """Draw a class-balanced sample of sentences from a file, with the two labels alternating.

    Args:
        path: A table that `read_sentences` can read.
        count: The number of sentences, which is rounded down to an even number.
        seed: The random seed.

    Returns:
        The sentences, and their labels as -1 and 1.

    Raises:
        InputError: If the file has too few sentences of one label.
    """
    texts, labels = read_sentences(path)
    generator = np.random.default_rng(seed)
    halves = [generator.permutation(np.flatnonzero(labels == sign)) for sign in (-1, 1)]
    fewest = min(map(len, halves))
    if fewest < count // 2:
        raise InputError(
            f"{path} has only {fewest} sentences of one label. Set text.sentences to at most "
            f"{2 * fewest}."
        )
    chosen = np.stack([half[: count // 2] for half in halves], axis=1).ravel()
    return [texts[index] for index in chosen], labels[chosen]


def embed(
    texts: Sequence[str], encoder: str, max_tokens: int, on_progress: Callable[[float], None]
) -> NDArray[np.float32]:
    """Return the [CLS] embedding of each text under a frozen BERT, as [texts, hidden size].

    Args:
        texts: The sentences to embed.
        encoder: The name of a keras-hub BERT preset, or its folder.
        max_tokens: The number of tokens at which a text is truncated.
        on_progress: Called before each batch with the share of the texts that is done.

    Raises:
        InputError: If keras-hub is not installed, or the encoder cannot be loaded.
    """
    try:
        import keras_hub
    except ImportError as error:
        raise missing_extra(f"The text stage ({error})", "text") from None
    try:
        backbone = keras_hub.models.BertBackbone.from_preset(encoder)
        tokenizer = keras_hub.models.BertTokenizer.from_preset(encoder)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the encoder {encoder}: {error}") from None
    tokenize = keras_hub.models.BertTextClassifierPreprocessor(
        tokenizer, sequence_length=max_tokens
    )
    tokens = {name: np.asarray(value) for name, value in tokenize(list(texts)).items()}

    # Batches of like length need little padding, which is most of the work otherwise.
    lengths = tokens["padding_mask"].sum(axis=1)
    order = np.argsort(lengths, kind="stable")
    vectors = []
    for start in range(0, len(order), _BATCH_SIZE):
        on_progress(start / len(order))
        rows = order[start : start + _BATCH_SIZE]
        batch = {name: value[rows, : lengths[rows].max()] for name, value in tokens.items()}
        vectors.append(np.asarray(backbone(batch)["sequence_output"][:, 0]))
    return np.concatenate(vectors)[np.argsort(order)]
