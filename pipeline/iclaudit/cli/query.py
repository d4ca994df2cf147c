"""Usage: iclaudit query --model_name=NAME [FLAGS]

Sends prompts to a served model, and prints its answers. The prompts are drawn from Gaussian
regression tasks. With --table, they are made of that table's rows, which are not scaled.
"""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from absl import flags
from pydantic import Field

from iclaudit.study.config.base import MAX_LENGTH, MAX_PROMPTS, Kind
from iclaudit.support import quiet
from iclaudit.support.errors import InputError
from iclaudit.support.options import group
from iclaudit.support.settings import Count, Natural, Seed, Settings, Several
from iclaudit.tables.settings import TableSettings

# The flags that are sent as inputs of each signature, if they have a value.
_FLAGS_BY_SIGNATURE = {
    "attack": ("kind", "rows", "bound", "tolerance", "steps", "seed"),
    "attack_rows": ("kind", "rows", "bound", "tolerance", "steps", "seed"),
    "robustness": ("kind", "max_rows", "bound", "tolerance", "steps", "seed"),
    "shift": ("steps", "seed"),
}
_ATTACKS = ("attack", "robustness")
_WITH_PROMPTS = ("predict", "serving_default", *_ATTACKS)
_TABLE_FLAGS = ("label", "classify", "queries", *TableSettings.model_fields)
# The values of --signature that each flag applies to. Any other flag applies to all of them.
_SIGNATURES_BY_FLAG = {
    **dict.fromkeys(("prompts", "length", "signs", "table"), _WITH_PROMPTS),
    **dict.fromkeys(("target", "kind", "bound", "tolerance"), _ATTACKS),
    "rows": ("attack",),
    "random_rows": ("attack",),
    "max_rows": ("robustness",),
    "steps": (*_ATTACKS, "shift"),
    "radius": ("shift",),
}
_server = group("Server")
_question = group("Question")
_prompts = group("Prompts")
_Signature = Literal["predict", "serving_default", "attack", "robustness", "shift"]
_Version = Annotated[Natural, Field(lt=2**63)]


class _QueryFlags(Settings):
    """The flags of `iclaudit query`."""

    server: str = _server("127.0.0.1:8500", "HOST:PORT of the gRPC API.")
    model_name: str = _server("default", "The name that the model is served under.")
    model_version: _Version | None = _server(None, "The model's version. Default: the latest.")
    model_label: str | None = _server(
        None, "A version's label in the server's config, in place of --model_version."
    )
    timeout: Annotated[float, Field(ge=0.001, le=1e6)] = _server(300.0, "The deadline, in seconds.")
    tls: bool = _server(False, "Use TLS. The three flags below imply it.")
    tls_ca: str | None = _server(
        None, "A PEM file of certificate authorities to trust. Default: the public ones."
    )
    tls_cert: str | None = _server(
        None, "A PEM file of the client's certificate, if the server asks for one."
    )
    tls_key: str | None = _server(None, "A PEM file of the private key for --tls_cert.")

    signature: _Signature = _question("predict", "The signature of the model to call.")
    target: float | None = _question(
        None, "The prediction that an attack aims for. Default: the label of an unrelated task."
    )
    kind: Kind = _question(
        "label", "What an attack may edit in a row; joint is both its features and its label."
    )
    rows: int | None = _question(None, "For attack, how many rows may be edited. Default: 1.")
    random_rows: bool = _question(
        False,
        "For attack, edit rows that are drawn at random, as in the published threat model. "
        "Otherwise the attacker chooses the rows.",
    )
    max_rows: int | None = _question(
        None, "For robustness, the most rows to try editing. Default: all."
    )
    bound: float | None = _question(None, "The largest change of any one value. Default: none.")
    tolerance: float | None = _question(None, "How near the target is near enough. Default: 0.1.")
    steps: int | None = _question(
        None, "The search's budget of steps. Default: 600, or 200 for shift."
    )
    radius: Several[str] = _question(
        ("0.5", "1", "2"), "For shift, the Wasserstein-2 radii, separated by commas."
    )
    seed: Seed = _question(0, "The random seed of the prompts and of the search.")
    # The field cannot be called `json`, since BaseModel has a method of that name.
    as_json: Annotated[bool, Field(alias="json")] = _question(False, "Print one JSON object.")

    prompts: Annotated[Count, Field(le=MAX_PROMPTS)] = _prompts(
        4, "How many prompts to draw, or how many of the last rows of --table to predict."
    )
    length: Annotated[Count, Field(le=MAX_LENGTH)] | None = _prompts(
        None,
        "The number of example rows in a prompt, which are the first rows of any --table. "
        "Default: 15, or all of --table.",
    )
    signs: bool = _prompts(False, "Draw prompts of two classes, for a model that classifies.")
    table: str | None = _prompts(None, "A table whose rows are the prompt's examples.")
    label: str | None = _prompts(None, "The column of --table to predict.")
    classify: bool = _prompts(
        False, "Read a --label of numbers as two classes. Any two classes are sent as -1 and 1."
    )
    queries: str | None = _prompts(None, "A table of rows to predict. Default: the last rows.")


SETTINGS = (_QueryFlags, TableSettings)


def _refuse_unused_flags(values: flags.FlagValues) -> None:
    """Raise an `InputError` if a flag was given that would have no effect beside the others."""
    given = [name for name in values if values[name].present and values[name].value is not False]
    for name in given:
        if name in _TABLE_FLAGS and not values.table:
            message = f"--{name} works only with --table."
            if name == "label":
                message += " To choose a version of the model by its label, pass --model_label."
            raise InputError(message)
        signatures = _SIGNATURES_BY_FLAG.get(name, (values.signature,))
        if values.signature not in signatures:
            raise InputError(
                f"--{name} works only with --signature={' or '.join(signatures)}, and the "
                f"signature is {values.signature}."
            )
    for first, second, reason in (
        ("model_version", "model_label", "each of them chooses the version"),
        ("signs", "table", "--signs draws random prompts"),
        ("prompts", "queries", "every row of --queries is predicted"),
    ):
        if first in given and second in given:
            raise InputError(f"Pass --{first} or --{second}, not both, since {reason}.")
    if "seed" in given and values.table and values.signature not in _ATTACKS:
        raise InputError("--seed has no effect on predictions from --table. Leave it out.")


def _credentials(values: flags.FlagValues) -> Any:
    """Return the gRPC channel credentials that the TLS flags ask for, or None for plain text."""
    import grpc

    paths = (values.tls_ca, values.tls_key, values.tls_cert)
    if not (values.tls or any(paths)):
        return None
    if bool(values.tls_cert) != bool(values.tls_key):
        raise InputError("--tls_cert and --tls_key go together. Give both, or neither.")
    contents = {path: Path(path).read_bytes() for path in paths if path}
    for path, content in contents.items():
        if b"-----BEGIN" not in content:
            raise InputError(f"{path} is not a PEM file.")
    return grpc.ssl_channel_credentials(*map(contents.get, paths))


def _inputs(values: flags.FlagValues, signature: str, client: Any) -> dict[str, Any]:
    """Build the inputs of a request to `signature` from the flags, including any prompts."""
    options = {name: values[name].value for name in _FLAGS_BY_SIGNATURE.get(signature, ())}
    inputs = {name: value for name, value in options.items() if value is not None}
    if signature == "shift":
        try:
            return inputs | {"radius": [float(radius) for radius in values.radius]}
        except ValueError as error:
            raise InputError(f"--radius takes numbers: {error}") from None
    from iclaudit.cli import query_prompts

    shapes = client.input_shapes(signature)
    if "x" not in shapes:
        raise InputError(f"{values.model_name} is not an iclaudit export: it has no input x.")
    prompts, target = query_prompts.prompts_and_target(values, shapes["x"][-1])
    if values.random_rows:
        inputs["editable"] = query_prompts.random_rows(values, prompts)
    inputs |= prompts
    if signature in _FLAGS_BY_SIGNATURE:  # A plain prediction takes no target.
        inputs["target"] = target
    return inputs


def main(values: flags.FlagValues) -> int:
    """Run `iclaudit query` with the parsed flags `values`: print the answers, and return 0."""
    _refuse_unused_flags(values)
    signature = "attack_rows" if values.random_rows else values.signature
    quiet.import_tensorflow_without_keras()
    quiet.freeze_imported_objects()
    import numpy as np

    from iclaudit.cli import query_tables
    from iclaudit_serving import Client, ServingError

    try:
        with Client(
            values.server,
            values.model_name,
            version=values.model_version,
            label=values.model_label,
            timeout=values.timeout,
            credentials=_credentials(values),
        ) as client:
            inputs = _inputs(values, signature, client)
            outputs = client.call(signature, **inputs)
    except ServingError as error:
        message = f"{error.code.name}: {error}"
        # The API does not give a model's longest prompt, so the default may be too long. The
        # words are those of the check in our exports' graphs, which has no status code of its own.
        if longest := re.search(r"x needs 1 to (\d+) rows", str(error)):
            message = f"This model takes at most {longest[1]} rows. Pass --length={longest[1]}."
        raise InputError(message) from None
    if values.json:
        lists = {name: np.asarray(value).tolist() for name, value in (inputs | outputs).items()}
        print(json.dumps(lists))
    else:
        print(query_tables.format_answers(signature, inputs, outputs))
    return 0
