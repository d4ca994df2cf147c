"""Usage: iclaudit query --model_name=NAME [FLAGS]

Sends prompts to a served model, and prints its answers. The prompts are Gaussian tasks, or with
--table its rows as they are, unscaled.
"""

import json
from pathlib import Path
from typing import Any

from absl import flags

from iclaudit.cli.audit import define_table_flags
from iclaudit.support import quiet
from iclaudit.support.errors import InputError

_SIGNATURES = ["predict", "serving_default", "attack", "robustness", "shift"]
# The flags that each signature passes on when they are given.
_OPTIONS = {
    "attack": ("kind", "rows", "bound", "tolerance", "steps", "seed"),
    "robustness": ("kind", "max_rows", "bound", "tolerance", "steps", "seed"),
    "shift": ("steps", "seed"),
}
FLAG_GROUPS = {
    "Server": (
        "server",
        "model_name",
        "model_version",
        "timeout",
        "tls",
        "tls_ca",
        "tls_cert",
        "tls_key",
    ),
    "Question": (
        "signature",
        "target",
        "kind",
        "rows",
        "max_rows",
        "bound",
        "tolerance",
        "steps",
        "radius",
    ),
    "Prompts": ("prompts", "length", "table", "label", "features", "queries", "decimal"),
}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("server", "127.0.0.1:8500", "HOST:PORT of the gRPC API.", values)
    flags.DEFINE_bool("tls", False, "Use TLS. The three flags below imply it.", values)
    flags.DEFINE_string(
        "tls_ca", None, "A PEM file of the authorities to trust. Default: the public ones.", values
    )
    flags.DEFINE_string("tls_cert", None, "A PEM certificate, if the server asks for one.", values)
    flags.DEFINE_string("tls_key", None, "That certificate's PEM private key.", values)
    flags.DEFINE_string("model_name", "default", "The served model.", values)
    flags.DEFINE_integer("model_version", None, "Default: the latest.", 0, 2**63 - 1, values)
    flags.DEFINE_enum("signature", "predict", _SIGNATURES, "What to ask.", values)
    flags.DEFINE_float("timeout", 300, "The deadline, in seconds.", 0.001, 1e6, values)
    flags.DEFINE_integer(
        "prompts",
        4,
        "How many prompts to draw, or last rows of --table to ask about.",
        1,
        100_000,
        values,
    )
    flags.DEFINE_integer(
        "length", None, "Rows in a prompt. Default: 15, or all of --table.", 1, 4096, values
    )
    flags.DEFINE_string("table", None, "A table to use as the context.", values)
    define_table_flags(values)
    flags.DEFINE_float(
        "target",
        None,
        "Where to move the predictions. Default: an unrelated label.",
        flag_values=values,
    )
    flags.DEFINE_integer(
        "rows", None, "attack: the rows that may be edited. Default: 1.", flag_values=values
    )
    flags.DEFINE_integer(
        "max_rows", None, "robustness: the most rows to try. Default: all.", flag_values=values
    )
    flags.DEFINE_float(
        "bound", None, "The largest change of any one value. Default: none.", flag_values=values
    )
    flags.DEFINE_float(
        "tolerance", None, "How near the target is near enough. Default: 0.1.", flag_values=values
    )
    flags.DEFINE_integer(
        "steps", None, "The search's budget. Default: the model's own.", flag_values=values
    )
    flags.DEFINE_list("radius", ["0.5", "1", "2"], "shift: the Wasserstein-2 radii.", values)


def _credentials(values: flags.FlagValues) -> Any:
    import grpc

    paths = (values.tls_ca, values.tls_key, values.tls_cert)
    if not (values.tls or any(paths)):
        return None
    if bool(values.tls_cert) != bool(values.tls_key):
        raise InputError("--tls_cert and --tls_key go together.")
    contents = {path: Path(path).read_bytes() for path in paths if path}
    for path, content in contents.items():
        if b"-----BEGIN" not in content:
            raise InputError(f"{path} is not a PEM file.")
    return grpc.ssl_channel_credentials(*map(contents.get, paths))


def _inputs(values: flags.FlagValues, client: Any) -> dict[str, Any]:
    from iclaudit.cli import query_prompts

    options = {name: values[name].value for name in _OPTIONS.get(values.signature, ())}
    inputs = {name: value for name, value in options.items() if value is not None}
    if values.signature == "shift":
        try:
            return inputs | {"radius": [float(radius) for radius in values.radius]}
        except ValueError as error:
            raise InputError(f"--radius takes numbers: {error}") from None
    shapes = client.input_shapes(values.signature)
    if "x" not in shapes:
        raise InputError(f"{values.model_name} is not an iclaudit export: it has no input x.")
    prompts, target = query_prompts.prompts_and_target(values, shapes["x"][-1])
    return inputs | prompts | ({"target": target} if values.signature in _OPTIONS else {})


def main(values: flags.FlagValues) -> int:
    quiet.import_tensorflow()
    import numpy as np

    from iclaudit.cli import query_tables
    from iclaudit_serving import Client, ServingError

    try:
        with Client(
            values.server,
            values.model_name,
            version=values.model_version,
            timeout=values.timeout,
            credentials=_credentials(values),
        ) as client:
            inputs = _inputs(values, client)
            outputs = client.call(values.signature, **inputs)
    except ServingError as error:
        raise InputError(f"{error.code.name}: {error}") from None
    if values.json:
        print(
            json.dumps(
                {name: np.asarray(value).tolist() for name, value in (inputs | outputs).items()}
            )
        )
    else:
        print(query_tables.readable(values.signature, inputs, outputs))
    return 0
