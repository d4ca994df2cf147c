"""Loading of a SavedModel into a Session in two steps, between which its graph can be changed.

`tf.compat.v1.saved_model.load` reads and runs a model in one call, so a caller could neither refuse
unsafe ops nor rewrite the graph. The functions here take the same steps, with public APIs only.
"""

from pathlib import Path

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from iclaudit_serving.errors import invalid_argument

_INIT_OP_SIGNATURE = "__saved_model_init_op"


def read_serving_graph(folder: Path) -> MetaGraphDef:
    """Return the graph with the tag "serve" of the SavedModel in `folder`, without running it.

    Raises:
        ServingError: If the folder has no readable SavedModel, or none with that tag.
    """
    binary_file = folder / tf.saved_model.SAVED_MODEL_FILENAME_PB
    text_file = folder / tf.saved_model.SAVED_MODEL_FILENAME_PBTXT
    model = SavedModel()
    try:
        if binary_file.exists():
            model.ParseFromString(binary_file.read_bytes())
        elif text_file.exists():
            text_format.Parse(text_file.read_text("utf-8"), model)
        else:
            raise invalid_argument(f"{folder} is not a SavedModel: it has no {binary_file.name}.")
    except (OSError, UnicodeError, message.DecodeError, text_format.ParseError) as error:
        raise invalid_argument(f"Cannot read the SavedModel in {folder}: {error}") from None
    for graph in model.meta_graphs:
        if set(graph.meta_info_def.tags) == {tf.saved_model.SERVING}:
            return graph
    raise invalid_argument(f'The SavedModel in {folder} has no graph whose only tag is "serve".')


def _init_op_name(graph: MetaGraphDef) -> str | None:
    """Return the name of the op that initialises the model's lookup tables, or None if it has none.

    TensorFlow 2 records the op in a signature, and TensorFlow 1 in one of two collections.
    """
    if _INIT_OP_SIGNATURE in graph.signature_def:
        return str(graph.signature_def[_INIT_OP_SIGNATURE].outputs[_INIT_OP_SIGNATURE].name)
    for key in (tf.compat.v1.saved_model.MAIN_OP_KEY, tf.compat.v1.saved_model.LEGACY_INIT_OP_KEY):
        if key in graph.collection_def:
            names = graph.collection_def[key].node_list.value
            if len(names) != 1:
                raise invalid_argument(f"The SavedModel's {key} has {len(names)} ops, and not one.")
            return str(names[0])
    return None


def _asset_feeds(graph: MetaGraphDef, folder: Path) -> dict[str, bytes]:
    """Return the path of each of a SavedModel's asset files, by the tensor that takes the path."""
    assets = list(graph.asset_file_def)
    if not assets and tf.saved_model.ASSETS_KEY in graph.collection_def:  # From TensorFlow 1.
        packed = graph.collection_def[tf.saved_model.ASSETS_KEY].any_list.value
        assets = [AssetFileDef.FromString(each.value) for each in packed]
    asset_folder = folder / tf.saved_model.ASSETS_DIRECTORY
    return {asset.tensor_info.name: bytes(asset_folder / asset.filename) for asset in assets}


def start_session(
    graph: MetaGraphDef, folder: Path, config: tf.compat.v1.ConfigProto
) -> tf.compat.v1.Session:
    """Return a new Session that holds a SavedModel, with its variables and tables initialised.

    Args:
        graph: The result of `read_serving_graph`, which may have been rewritten since.
        folder: The SavedModel's folder, which has its variables and assets.
        config: The Session's settings.
    """
    variables = folder / tf.saved_model.VARIABLES_DIRECTORY / tf.saved_model.VARIABLES_FILENAME
    with tf.Graph().as_default():
        session = tf.compat.v1.Session(config=config)
        saver = tf.compat.v1.train.import_meta_graph(graph)
        if saver is not None:  # A model without variables has no saver.
            saver.restore(session, str(variables))
        init_op = _init_op_name(graph)
        if init_op is not None:
            session.run(init_op, _asset_feeds(graph, folder))
    return session
