"""What a model takes as input, what it gives, and what it costs to run."""

import dataclasses
from typing import Literal

DEFAULT_BUDGET = 40


@dataclasses.dataclass(frozen=True)
class Traits:
    """The facts about a model that an audit plans by, like scikit-learn's estimator tags.

    A wrapper starts from its member's traits, whole, and replaces those that wrapping changes.

    Attributes:
        classifies: It predicts classes, even if the labels are numbers.
        gives_probabilities: Its class scores are the probabilities that it reports.
        is_exact: It only counts or selects labels, so its outputs have no rounding error.
        penalty: The ridge penalty, if it is one of our linear models or wraps one.
        reads_text: It reads every cell as text, as a language model does.
        text_columns: The string columns that it embeds as free text, and does not take for
            categories: those that look like "prose", "all strings", or none.
        takes_missing: It may accept missing features, so it is worth trying on them.
        takes_rounding: It uses the allowance of --rounding.
        takes_sources: It limits what the rows of one source can do, so --source applies to it.
        max_rows: The longest context that it holds.
        retrieves: It, or a model inside it, retrieves each query's rows from an example store.
        rows_in_use: How many rows each query's prediction depends on, if only its nearest ones.
        is_users_own: It runs the user's own code, which must get the user's table unchanged.
        is_metered: Each prediction is a request to a server, and their number is capped.
        is_thread_safe: Copies from `Model.for_one_call` can run at the same time.
        shares_work: Predicting all queries costs about as much as predicting one.
        refits_per_prediction: How many fits one prediction takes, such as one for each part.
        budget: The default number of edits to try for each query.
        edits_at_once: The batch size for edits. Settled queries drop out between batches.
    """

    classifies: bool = False
    gives_probabilities: bool = False
    is_exact: bool = False
    penalty: float | None = None

    reads_text: bool = False
    text_columns: Literal["prose", "all strings"] | None = None
    takes_missing: bool = False
    takes_rounding: bool = False
    takes_sources: bool = False
    max_rows: int | None = None
    retrieves: bool = False
    rows_in_use: int | None = None
    is_users_own: bool = False

    is_metered: bool = False
    is_thread_safe: bool = False
    shares_work: bool = True
    refits_per_prediction: int = 1
    budget: int = DEFAULT_BUDGET
    edits_at_once: int = 64
