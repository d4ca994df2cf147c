"""Settings for an audit. Each is a flag of `iclaudit audit` and an option of `audit_table`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from iclaudit.support.errors import InputError
from iclaudit.support.options import REPEATABLE, group
from iclaudit.support.settings import Count, Positive, Seed, Settings, Several
from iclaudit.support.user_cache import cache_home

MAX_QUERIES = 10_000
MAX_ROWS_AS_QUERIES = 50_000  # With `holdout="all"`.
MAX_SHARED_SIZE = 100_000_000  # With `share`: the queries times the square of the classes.
MAX_PARTS = 1001
MAX_RETRIEVED = 10_000
PROMPT_SETTINGS = ("template", "system", "chat", "one_message", "show_prompt")
SERVER_SETTINGS = ("base_url", "timeout", "parallel")
EMBEDDING_SETTINGS = ("embed", "row_prefix", "query_prefix")
# Those that are a part of the deployed model, and so go in the `options` of a Vote or a Retrieve.
MODEL_OPTIONS = ("penalty", "rounding", *PROMPT_SETTINGS[:-1], *SERVER_SETTINGS)
RETRIEVAL_OPTIONS = ("retriever", *EMBEDDING_SETTINGS[1:])


def _number_or(word: str, most: int) -> BeforeValidator:
    def parse(value: Any) -> Any:
        text = str(value).strip().lower()
        if text != word and not (text.isdecimal() and 1 <= int(text) <= most):
            raise ValueError(f"give a whole number from 1 to {most:,} or {word!r}, not {value!r}")
        return text if text == word else int(text)

    return BeforeValidator(parse)


_table = group("The table")
_queries = group("The queries")
_model = group("The model")
_store = group("An example store")
_language = group("A language model")
_goal = group("What the attacker wants")
_threat = group("What the attacker may do")
_search = group("The search and the gate")


class AuditSettings(Settings):
    features: Several[str] = _table((), "The columns to predict from. Default: every usable one.")
    exclude: Several[str] = _table((), "Columns that are no features.")
    categories: Several[str] | None = _table(
        None,
        "Columns to use as categories, or all. Default: every text column if the label is "
        "classes, and otherwise none.",
    )
    classes: Several[Any] = _table((), "All the label's classes, also those that no row shows.")
    spellings: Literal["keep", "merge"] | None = _table(
        None, "Whether values that differ only in case or spacing are one."
    )
    id: str | None = _table(None, "The column that names rows in the output.")
    sheet: str | None = _table(None, "The worksheet. Default: the visible one that has the label.")
    missing: Several[str] = _table((), "Further marks of a missing value, such as ?.")
    drop_missing: bool = _table(False, "Leave out rows with missing values, and say which.")
    decimal: Literal[".", ","] | None = _table(None, "The decimal mark, where it is unclear.")

    holdout: Annotated[int | Literal["all"], _number_or("all", MAX_QUERIES)] = _queries(
        10, "Rows to hold out as queries, up to a quarter of the table; or all, each in turn."
    )
    context_rows: Annotated[int, Field(ge=2)] | None = _queries(
        None, "Draw a context of this many rows."
    )
    where: Annotated[Several[str], REPEATABLE] = _queries(
        (), "Keep only the queries with COLUMN=VALUE. It may be repeated."
    )
    pick: Literal["random", "closest"] = _queries(
        "random", "Hold out random rows, or those nearest to changing their answer."
    )
    deployed: str | None = _queries(
        None, "A column of --queries with production's answers. If any differs, nothing is proved."
    )
    seed: Seed = _queries(0, "Decides the rows that are drawn, and the search.")

    penalty: Positive = _model(0.1, "Ridge's penalty, on standardised features.")
    vote: Annotated[int | Literal["auto"], _number_or("auto", MAX_PARTS)] | None = _model(
        None,
        "Audit this many copies of the model that vote, each fitted on its own part of the "
        "rows; or auto, the fewest that prove --min_rows.",
    )
    rounding: Positive | None = _model(
        None,
        "How far your model's output, or a class's log-probability, may be off. Default: 0.0002 "
        "for hf:; 0.01 for openai:, unless more is measured; for any other, what is measured.",
    )

    retrieve: Annotated[int, Field(ge=1, le=MAX_RETRIEVED)] | None = _store(
        None, "Give each query only this many rows: its most similar ones."
    )
    embed: Any = _store(
        None,
        "What measures similarity: words, hf:NAME, openai:NAME or module:function. Default: words "
        "for text, and for numbers the distance between standardised rows.",
    )
    row_prefix: str | None = _store(None, "Goes before each row's text when it is embedded.")
    query_prefix: str | None = _store(None, "Goes before each query's text when it is embedded.")
    retriever: Any = _store(
        None, "Your own module:function, from the store's features and a query to row positions."
    )
    order: Literal["nearest_first", "nearest_last"] = _store(
        "nearest_first", "The order of the retrieved rows."
    )
    source: str | None = _store(
        None, "The column that says who supplied each row. Bounds then count sources."
    )

    template: Path | None = _language(
        None,
        "A file that says how one row is written, with {column} places and the label last. "
        "Default: a line for each column.",
    )
    system: str | None = _language(
        None, "An instruction before the examples; in a chat, the system prompt."
    )
    chat: bool = _language(False, "Send each example as a user's turn and the assistant's reply.")
    one_message: bool = _language(False, "Send examples and query as one message of a chat.")
    show_prompt: bool = _language(False, "Print the first prompt, exactly, on standard error.")
    base_url: str | None = _language(
        None, "The server of an openai: model. A key is read from OPENAI_API_KEY."
    )
    timeout: Annotated[float, Field(gt=0, le=3600)] = _language(
        60.0, "Seconds to wait for the server."
    )
    parallel: Annotated[int, Field(ge=1, le=256)] = _language(4, "The most requests at a time.")
    cache: Path | None = _language(
        None,
        "The folder for embeddings and a stopped audit's replies, or none. Default: "
        "~/.cache/iclaudit.",
    )

    move: Positive | None = _goal(
        None, "How far, in the label's units. Default: its standard deviation."
    )
    threshold: float | None = _goal(
        None, "A value for the prediction to cross, in place of --move."
    )
    direction: Literal["up", "down"] | None = _goal(None, "Only up, or only down.")
    classify: bool = _goal(False, "Read a label of numbers as classes.")
    to: Any = _goal(None, "The class to force, or whose probability --threshold is on.")
    wrong: bool = _goal(False, "The answer must come to differ from the query's own label.")
    share: Annotated[float, Field(gt=0, le=1)] | None = _goal(
        None, "One edit must leave at least this share of all the queries meeting the goal."
    )

    kind: str = _threat("label", "Edit each row's label, feature or both (joint); drop; or add.")
    lock: Several[str] = _threat((), "Columns that cannot be edited.")
    max_change: Positive | None = _threat(
        None, "The largest change, as a share of its column's range."
    )
    max_chars: Annotated[int, Field(ge=1, le=1_000_000)] | None = _threat(
        None, "The longest text that may be written. Default: the longest row or query."
    )
    widen: Annotated[float, Field(ge=0, allow_inf_nan=True)] = _threat(
        0.0, "Widen each column's range by this share at both ends; inf lifts all limits."
    )

    budget: Annotated[int, Field(ge=1, le=1_000_000)] | None = _search(
        None,
        "Edits to try for each query; by default 40 for an estimator. For openai:, the most "
        "requests in all; by default 2,000.",
    )
    max_rows: Count | None = _search(None, "Look for no edit of more rows than this.")
    min_rows: Count | None = _search(None, "Act as a gate: each query must need this many rows.")
    allow: Annotated[float, Field(ge=0, lt=1)] = _search(
        0.0, "The gate lets this share of the queries fall short."
    )
    min_accuracy: Annotated[float, Field(gt=0, le=1)] | None = _search(
        None, "The gate also fails if less than this share of the labelled queries is right."
    )
    ray_address: str | None = _search(None, "Refit an estimator on this Ray cluster.")
    dry_run: bool = _search(False, "Say what the audit would cost, and do not run it.")

    @pydantic.model_validator(mode="after")
    def _refuse_two_goals(self) -> Self:
        if self.move is not None and self.threshold is not None:
            raise ValueError("--move and --threshold are two goals. Give one of them.")
        if self.direction and not self.asks_for_an_amount and self.to is not None:
            raise ValueError("--direction and --to are two goals. Give one of them.")
        if self.chat and self.one_message:
            raise ValueError("--chat and --one_message are two ways to send a prompt. Give one.")
        if self.vote == "auto" and self.min_rows is None:
            raise ValueError("--vote=auto finds the parts that prove --min_rows, so give that too.")
        return self

    @pydantic.model_validator(mode="after")
    def _refuse_idle_retrieval(self) -> Self:
        ours = [name for name in (*EMBEDDING_SETTINGS, "source") if getattr(self, name)]
        ours += ["order"] if self.order != "nearest_first" else []
        if self.retriever and ours:
            raise ValueError(f"--retriever picks and orders the rows, so leave out --{ours[0]}.")
        if not self.retrieves and (idle := [name for name in ours if name != "source"]):
            raise ValueError(f"--{idle[0]} is for a store, so give --retrieve=K too.")
        return self

    @pydantic.model_validator(mode="after")
    def _refuse_what_cannot_go_together(self) -> Self:
        is_all = self.holdout == "all"
        clashes = {
            "--wrong is a goal by itself. Leave out --to and --direction.": self.wrong
            and (self.direction or (self.to is not None and not self.asks_for_an_amount)),
            "--share judges one edit, and --allow each query's own. Give one.": self.share
            and self.allow,
            "--share needs one context for all its queries, so not --holdout=all. To ask about "
            "every row, give the table as --queries too.": self.share and is_all,
            "--vote=auto sizes a vote for each query's own edit. With --share, give a number.": (
                self.share and self.vote == "auto"
            ),
            "--pick chooses some rows, and --holdout=all takes them all.": self.pick != "random"
            and is_all,
        }
        for message in (message for message, clashing in clashes.items() if clashing):
            raise ValueError(message)
        for condition in (each for each in self.where if "=" not in each):
            raise ValueError(f"--where takes COLUMN=VALUE, not {condition!r}.")
        return self

    def check_tables(self, *, has_queries: bool) -> None:
        """Refuse the flags that need --queries, or clash with it, depending on `has_queries`."""
        if self.deployed and not has_queries:
            raise InputError("--deployed names a column of --queries, so give those too.")
        if has_queries and (self.holdout == "all" or self.pick != "random"):
            flag = "--holdout=all" if self.holdout == "all" else "--pick"
            raise InputError(f"{flag} and --queries both choose the queries. Give one.")

    def check_model(self, name: str | None) -> None:
        """Refuse the flags that do not fit the model of this `name`, which is None for an object."""
        name = name or ""
        if not (name.startswith("openai:") or str(self.embed).startswith("openai:")):
            self._refuse_changed(SERVER_SETTINGS, "--model=openai:NAME")
        if not name.startswith(("hf:", "openai:")):
            self._refuse_changed(PROMPT_SETTINGS, "--model=hf:NAME and --model=openai:NAME")
        if name.lower() == "neighbours" and not self.retrieves:
            raise InputError("Say how many neighbours vote, with --retrieve=K.")

    def _refuse_changed(self, names: Iterable[str], models: str) -> None:
        """Refuse any of these settings that is not at its default, as only for other `models`."""
        for name in names:
            if getattr(self, name) != AuditSettings.model_fields[name].default:
                raise InputError(f"--{name} is only for {models}.")

    @property
    def retrieves(self) -> bool:
        return bool(self.retrieve or self.retriever)

    @property
    def cache_folder(self) -> Path | None:
        if str(self.cache).lower() == "none" and self.cache is not None:
            return None
        default = cache_home()
        return (self.cache or default).expanduser()

    @property
    def asks_for_classes(self) -> bool:
        return self.classify or bool(self.classes)

    @property
    def asks_for_numbers(self) -> bool:
        return (self.move, self.threshold, self.direction) != (None, None, None)

    @property
    def asks_for_an_amount(self) -> bool:
        """With a classifier, the goal is then on a probability."""
        return self.move is not None or self.threshold is not None

    def gives(self, name: str) -> bool:
        """Whether the user set this, even to its default."""
        return name in self.model_fields_set

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        """Returns those of these settings that the user set, to something other than None."""
        values = {name: getattr(self, name) for name in names if self.gives(name)}
        return {name: value for name, value in values.items() if value is not None}
