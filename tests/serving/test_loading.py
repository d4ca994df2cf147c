"""SavedModels of every generation load as TensorFlow's own loader would load them."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from iclaudit_serving import ServingError
from iclaudit_serving.servable import Servable

v1 = tf.compat.v1


def table_of(file):
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        file, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    return tf.lookup.StaticHashTable(lines, -1)


def save_tf2(folder, vocabulary):
    module = tf.Module()
    module.table, module.offset = table_of(vocabulary), tf.Variable(np.int64(10))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def look_up(words):
        return {"ids": module.table.lookup(words) + module.offset}

    tf.saved_model.save(module, str(folder), look_up)


def save_tf1(folder, vocabulary, init_key=v1.saved_model.MAIN_OP_KEY, as_text=False):
    with tf.Graph().as_default(), v1.Session() as session:
        words = v1.placeholder(tf.string, [None])
        ids = table_of(vocabulary).lookup(words) + tf.Variable(np.int64(10))
        session.run(v1.global_variables_initializer())
        v1.add_to_collection(init_key, v1.tables_initializer())
        signature = v1.saved_model.predict_signature_def({"words": words}, {"ids": ids})
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {"serving_default": signature},
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
        )
        builder.save(as_text)


def save_oldest_as_text(folder, vocabulary):
    save_tf1(folder, vocabulary, v1.saved_model.LEGACY_INIT_OP_KEY, as_text=True)


@pytest.mark.parametrize("save", [save_tf2, save_tf1, save_oldest_as_text])
def test_variables_tables_and_assets_are_restored(save, tmp_path):
    vocabulary = tmp_path / "vocabulary.txt"
    vocabulary.write_text("a\nb\n")
    save(tmp_path / "saved", str(vocabulary))
    vocabulary.unlink()
    servable = Servable((tmp_path / "saved").rename(tmp_path / "moved"))
    outputs = servable.run("serving_default", {"words": np.array([b"b", b"a", b"c"], object)})
    assert outputs["ids"].tolist() == [11, 10, 9]


def serialised(graph):
    return text_format.Parse(f"meta_graphs {{ {graph} }}", SavedModel()).SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no saved_model.pb"),
        (b"corrupt", "Cannot read the SavedModel"),
        (serialised('meta_info_def { tags: "train" }'), 'only tag is "serve"'),
        (
            serialised('meta_info_def { tags: "serve" } graph_def { node { op: "PyFunc" } }'),
            "uses PyFunc",
        ),
    ],
    ids=["missing", "corrupt", "tag", "python"],
)
def test_a_model_that_cannot_be_served_is_refused_with_the_cause(content, message, tmp_path):
    if content:
        (tmp_path / "saved_model.pb").write_bytes(content)
    with pytest.raises(ServingError, match=message):
        Servable(tmp_path)
