"""Settings for an audit. Each is a flag of `iclaudit audit` and an option of `audit_table`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from iclaudit.support.errors import InputError
from iclaudit.support.options import REPEATABLE, group
from iclaudit.support.settings import Count, Positive, Seed, Several
from iclaudit.support.user_cache import cache_home
from iclaudit.tables.settings import TableSettings, table_flag

MAX_QUERIES = 10_000
# This limits the queries with `holdout="all"`.
MAX_ROWS_AS_QUERIES = 50_000
# With `share`, this limits the number of queries times the squared number of classes.
MAX_SHARED_SIZE = 100_000_000
MAX_PARTS = 1001
MAX_RETRIEVED = 10_000
PROMPT_SETTINGS = ("template", "system", "chat", "one_message", "show_prompt")
SERVER_SETTINGS = ("base_url", "timeout", "parallel")
EMBEDDING_SETTINGS = ("embed", "row_prefix", "query_prefix")
# These settings are a part of the deployed model, so go in the `options` of a Vote or a Retrieve.
MODEL_OPTIONS = ("penalty", "rounding", *PROMPT_SETTINGS[:-1], *SERVER_SETTINGS)
RETRIEVAL_OPTIONS = ("retriever", *EMBEDDING_SETTINGS[1:])


def _number_or(word: str, most: int) -> BeforeValidator:
    """Return a pydantic validator that accepts a whole number from 1 to `most`, or one `word`."""

    def parse(value: Any) -> Any:
        text = str(value).strip().lower()
        if text != word and not (text.isdecimal() and 1 <= int(text) <= most):
            raise ValueError(f"give a whole number from 1 to {most:,} or {word!r}, not {value!r}")
        return text if text == word else int(text)

    return BeforeValidator(parse)


_queries = group("The queries")
_model = group("The model")
_store = group("An example store")
_language = group("A language model")
_goal = group("What the attacker wants")
_threat = group("What the attacker may do")
_search = group("The search and the gate")


class AuditSettings(TableSettings):
    """The validated options of a data poisoning audit, each described by its `--help` text."""

    classes: Several[Any] = table_flag(
        (), "All the label's classes, including any that no row has."
    )
    id: str | None = table_flag(None, "The column that names rows in the output.")

    holdout: Annotated[int | Literal["all"], _number_or("all", MAX_QUERIES)] = _queries(
        10,
        "The number of rows to hold out as queries, at most a quarter of the table. With all, "
        "each row is held out in turn.",
    )
    context_rows: Annotated[int, Field(ge=2)] | None = _queries(
        None, "Let the model learn from only this many rows, drawn at random."
    )
    where: Annotated[Several[str], REPEATABLE] = _queries(
        (), "Keep only the queries with COLUMN=VALUE. It may be repeated."
    )
    pick: Literal["random", "closest"] = _queries(
        "random", "Hold out random rows, or those whose predictions seem closest to changing."
    )
    deployed: str | None = _queries(
        None,
        "A column of --queries with the predictions that production made. If any differs from "
        "the audited model's, nothing is proved.",
    )
    seed: Seed = _queries(0, "The seed for drawing rows, and for the search.")

    penalty: Positive = _model(0.1, "Ridge's penalty, on standardised features.")
    vote: Annotated[int | Literal["auto"], _number_or("auto", MAX_PARTS)] | None = _model(
        None,
        "Audit an ensemble of this many copies of the model, which are each fitted on their own "
        "part of the rows, and vote. With auto, find the fewest copies that pass --min_rows.",
    )
    rounding: Positive | None = _model(
        None,
        "The rounding error to allow in your model's output, or in a class's log-probability. "
        "Default: 0.0002 for hf: models, 0.01 for openai: models unless more is measured, and "
        "for others what is measured.",
    )

    retrieve: Annotated[int, Field(ge=1, le=MAX_RETRIEVED)] | None = _store(
        None, "Retrieve this many of the most similar rows for each query, and use only those."
    )
    embed: Any = _store(
        None,
        "The embedding that measures similarity: words, hf:NAME, openai:NAME or module:function. "
        "Default: words for text, and for numbers the distance between standardised rows.",
    )
    row_prefix: str | None = _store(None, "A prefix for each row's text when it is embedded.")
    query_prefix: str | None = _store(None, "A prefix for each query's text when it is embedded.")
    retriever: Any = _store(
        None,
        "Your own retriever, as module:function. It takes the store's features and a query, and "
        "returns the positions of the rows to use.",
    )
    order: Literal["nearest_first", "nearest_last"] = _store(
        "nearest_first", "The order in which the model gets the retrieved rows."
    )
    source: str | None = _store(
        None, "The column that says who supplied each row. Bounds then count sources, not rows."
    )

    template: Path | None = _language(
        None,
        "A file with the prompt's text for one row, with {column} placeholders and the label "
        "last. Default: a line for each column.",
    )
    system: str | None = _language(
        None, "An instruction that goes before the examples. In a chat, it is the system prompt."
    )
    chat: bool = _language(False, "Send each example as a user's turn and the assistant's reply.")
    one_message: bool = _language(False, "Send examples and query as one message of a chat.")
    show_prompt: bool = _language(False, "Print the first prompt, exactly, on standard error.")
    base_url: str | None = _language(
        None, "The address of an openai: model's server. A key is read from OPENAI_API_KEY."
    )
    timeout: Annotated[float, Field(gt=0, le=3600)] = _language(
        60.0, "Seconds to wait for the server."
    )
    parallel: Annotated[int, Field(ge=1, le=256)] = _language(
        4, "The most requests to send at a time."
    )
    cache: Path | None = _language(
        None,
        "The folder that caches embeddings and a stopped audit's replies, or the word none. "
        "Default: iclaudit/ in $XDG_CACHE_HOME, or else in ~/.cache.",
    )

    move: Positive | None = _goal(
        None,
        "How far the prediction must move, in the label's units. Default: the label's standard "
        "deviation.",
    )
    threshold: float | None = _goal(
        None, "A value that the prediction must cross, in place of --move."
    )
    direction: Literal["up", "down"] | None = _goal(None, "Count only a change in this direction.")
    classify: bool = _goal(False, "Read a label of numbers as classes.")
    to: Any = _goal(
        None,
        "The class that the prediction must become. With --threshold or --move, the class whose "
        "probability is meant.",
    )
    wrong: bool = _goal(False, "The prediction must become wrong, by the query's true label.")
    share: Annotated[float, Field(gt=0, le=1)] | None = _goal(
        None, "Look for one edit that meets the goal on at least this share of all the queries."
    )

    kind: str = _threat(
        "label",
        "How rows are poisoned: label changes their labels, feature their features, and joint "
        "both; drop removes rows, and add appends new ones.",
    )
    lock: Several[str] = _threat((), "Columns that the attacker cannot change.")
    max_change: Positive | None = _threat(
        None, "The largest change to a number, as a share of its column's range."
    )
    max_chars: Annotated[int, Field(ge=1, le=1_000_000)] | None = _threat(
        None,
        "The most characters in a text that the attacker writes. Default: as many as in the "
        "longest row or query.",
    )
    widen: Annotated[float, Field(ge=0, allow_inf_nan=True)] = _threat(
        0.0,
        "The attacker's numbers stay within each column's range, widened by this share at both "
        "ends. With inf, there is no limit.",
    )

    budget: Annotated[int, Field(ge=1, le=1_000_000)] | None = _search(
        None,
        "The number of edits to try for each query, by default 40 for an estimator. For an "
        "openai: model, it is the most requests in all, by default 2,000.",
    )
    max_rows: Count | None = _search(None, "Search only for edits of at most this many rows.")
    min_rows: Count | None = _search(
        None,
        "Act as a gate, which passes only if every query provably needs this many poisoned rows.",
    )
    allow: Annotated[float, Field(ge=0, lt=1)] = _search(
        0.0, "The share of the queries that may miss --min_rows without failing the gate."
    )
    min_accuracy: Annotated[float, Field(gt=0, le=1)] | None = _search(
        None, "Also fail the gate if the accuracy on the labelled queries is below this share."
    )
    ray_address: str | None = _search(None, "Refit an estimator on this Ray cluster.")
    dry_run: bool = _search(False, "Say what the audit would cost, and do not run it.")

    @pydantic.model_validator(mode="after")
    def _refuse_two_goals(self) -> Self:
        """Check for two goals, two prompt formats, or --vote=auto without --min_rows."""
        if self.move is not None and self.threshold is not None:
            raise ValueError("--move and --threshold are two goals. Give one of them.")
        if self.direction and not self.asks_for_an_amount and self.to is not None:
            raise ValueError("--direction and --to are two goals. Give one of them.")
        if self.chat and self.one_message:
            raise ValueError("--chat and --one_message are two ways to send a prompt. Give one.")
        if self.vote == "auto" and self.min_rows is None:
            raise ValueError(
                "--vote=auto finds the smallest vote that passes --min_rows, so give that flag too."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _refuse_unused_retrieval_flags(self) -> Self:
        """Check that the flags of our own retrieval are given only when it is in use."""
        given = [name for name in (*EMBEDDING_SETTINGS, "source") if getattr(self, name)]
        if self.order != "nearest_first":
            given.append("order")
        if self.retriever and given:
            raise ValueError(f"--retriever picks and orders the rows, so leave out --{given[0]}.")
        unused = [name for name in given if name != "source"]  # A vote uses --source too.
        if unused and not self.retrieves:
            raise ValueError(f"--{unused[0]} is for an example store, so give --retrieve=K too.")
        return self

    @pydantic.model_validator(mode="after")
    def _refuse_conflicting_flags(self) -> Self:
        """Check that no two flags on the goal or the queries conflict, and --where's syntax."""
        forces_class = self.to is not None and not self.asks_for_an_amount
        if self.wrong and (self.direction or forces_class):
            raise ValueError("--wrong is a goal by itself. Leave out --to and --direction.")
        if self.share and self.allow:
            raise ValueError(
                "--share judges one edit against many queries, and --allow a separate edit for "
                "each query. Give one of them."
            )
        if self.share and self.holdout == "all":
            raise ValueError(
                "--share needs one context for all its queries, which --holdout=all does not give. "
                "To ask about every row, give the table as --queries instead."
            )
        if self.share and self.vote == "auto":
            raise ValueError(
                "--vote=auto sizes a vote against a separate edit for each query. With --share, "
                "give --vote a number."
            )
        if self.pick != "random" and self.holdout == "all":
            raise ValueError(
                "--pick chooses some rows, but --holdout=all takes them all. Give one of them."
            )
        for condition in self.where:
            if "=" not in condition:
                raise ValueError(f"--where takes COLUMN=VALUE, not {condition!r}.")
        return self

    def check_tables(self, *, has_queries: bool) -> None:
        """Check that no flag needs --queries, or conflicts with it if `has_queries` is true."""
        if self.deployed and not has_queries:
            raise InputError("--deployed names a column of --queries, so give --queries too.")
        if has_queries and (self.holdout == "all" or self.pick != "random"):
            flag = "--holdout=all" if self.holdout == "all" else "--pick"
            raise InputError(f"{flag} and --queries both choose the queries. Give one of them.")

    def check_model(self, name: str | None) -> None:
        """Check that the flags fit the model of this `name`, which is None for a Python object."""
        name = name or ""
        if not (name.startswith("openai:") or str(self.embed).startswith("openai:")):
            self._refuse_changed(SERVER_SETTINGS, "--model=openai:NAME")
        if not name.startswith(("hf:", "openai:")):
            self._refuse_changed(PROMPT_SETTINGS, "--model=hf:NAME and --model=openai:NAME")
        if name.lower() == "neighbours" and not self.retrieves:
            raise InputError(
                "--model=neighbours needs the number of neighbours. Give --retrieve=K."
            )

    def _refuse_changed(self, names: Iterable[str], models: str) -> None:
        """Check that the settings `names` have their defaults, as they apply only to `models`."""
        for name in names:
            if getattr(self, name) != AuditSettings.model_fields[name].default:
                raise InputError(f"--{name} is only for {models}.")

    @property
    def retrieves(self) -> bool:
        """Whether the flags ask for retrieval, so that each query gets its own nearest rows."""
        return bool(self.retrieve or self.retriever)

    @property
    def cache_folder(self) -> Path | None:
        """The folder in which to cache embeddings and replies, or None with --cache=none."""
        if self.cache is not None and str(self.cache).lower() == "none":
            return None
        default = cache_home()
        return (self.cache or default).expanduser()

    @property
    def asks_for_classes(self) -> bool:
        """Whether --classify or --classes says that the label holds classes."""
        return self.classify or bool(self.classes)

    @property
    def asks_for_numbers(self) -> bool:
        """Whether --move, --threshold or --direction sets a goal that suits a numeric label."""
        return (self.move, self.threshold, self.direction) != (None, None, None)

    @property
    def asks_for_an_amount(self) -> bool:
        """Whether --move or --threshold is given, which for a classifier act on a probability."""
        return self.move is not None or self.threshold is not None

    def gives(self, name: str) -> bool:
        """Return whether the user explicitly set the setting `name`, even to its default."""
        return name in self.model_fields_set

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the values of those settings among `names` that the user set, other than None."""
        values = {name: getattr(self, name) for name in names if self.gives(name)}
        return {name: value for name, value in values.items() if value is not None}
