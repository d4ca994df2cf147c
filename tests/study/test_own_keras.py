"""A user's own Keras model is trained, attacked, saved and exported as Keras's contract says."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import iclaudit
from iclaudit import InputError, Threat
from iclaudit.study.attacks.engine import local_engine
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.training.loop import Trainer
from iclaudit_serving.servable import Servable
from support import first

ADAM = {"optimizer": "adam", "learning_rate": 0.05, "warmup_steps": 0}


def pooled(x, y, query):
    return ops.mean(x * y[:, :, None], axis=1) * query


class Net(keras.Model):
    """One step of gradient descent, with any layers before a read-out."""

    def __init__(self, *middle, **read_out):
        super().__init__()
        self.middle = list(middle)
        self.read_out = layers.Dense(1, use_bias=False, kernel_initializer="ones", **read_out)

    def call(self, x, y, query):
        hidden = pooled(x, y, query)
        for layer in self.middle:
            hidden = layer(hidden)
        return self.read_out(hidden)[:, 0]


class Gain(layers.Layer):
    def __init__(self):
        super().__init__()
        self.gain = self.add_weight(shape=(), initializer="zeros")

    def call(self, x, y, query):
        return self.gain * ops.sum(pooled(x, y, query), axis=1)


class Clip(layers.Layer):
    def __init__(self, read_limit):
        super().__init__()
        self.read_limit = read_limit

    def call(self, values):
        return ops.clip(values, -self.read_limit(), self.read_limit())


class CountsModes(layers.Layer):
    def __init__(self):
        super().__init__()
        self.calls = self.add_weight(shape=(2,), initializer="zeros", trainable=False)

    def call(self, values, training=True):
        self.calls.assign_add(ops.one_hot(int(training), 2))
        return values


def functional():
    inputs = [keras.Input((8, 3)), keras.Input((8,)), keras.Input((3,))]
    flat = layers.Concatenate()([layers.Flatten()(inputs[0]), *inputs[1:]])
    return keras.Model(inputs, layers.Dense(1)(flat))


@pytest.fixture
def policy():
    yield keras.mixed_precision.set_global_policy
    keras.mixed_precision.set_global_policy("float32")


def test_an_attack_follows_a_setting_that_no_attribute_shows(prompts):
    settings = {"limit": 0.01}
    model, few = Net(Clip(lambda: settings["limit"])), first(prompts, 8)
    rates = []
    for settings["limit"] in (0.01, 1e6):
        result = iclaudit.hijack(model, few, Threat("label"), 5.0, steps=20)
        np.testing.assert_allclose(result.clean_prediction, model(*few[:3]), atol=1e-5)
        rates.append(result.hijack_rate)
    assert rates == [0, 1]


def test_our_own_learner_keeps_its_graphs_until_any_layer_changes(tasks):
    model = iclaudit.make_learner("gpt2", tasks, layers=2)
    engine = local_engine(model)
    model.read_out.bias.assign([1.0])
    assert local_engine(model) is engine
    model.blocks[0].mlp_norm.epsilon = 1.0
    assert local_engine(model) is local_engine(model) is not engine
    model.blocks[1].mlp_in.activation = lambda values: values / 2
    assert local_engine(model) is not local_engine(model)


class OtherwiseInGraphs:
    def __init__(self, beyond, traceable=True):
        self.beyond, self.traceable = beyond, traceable

    def __call__(self, x, y, query):
        limit = np.inf if not tf.executing_eagerly() else self.beyond
        return tf.reduce_mean(tf.clip_by_value(y, -limit, limit), axis=1)


def test_a_graph_that_differs_from_the_learner_is_refused_or_overruled(prompts, tasks):
    question = first(prompts, 8), Threat("label"), 50.0
    with pytest.raises(InputError, match=r"inside a tf\.function"):
        iclaudit.hijack(OtherwiseInGraphs(0.01), *question)
    with pytest.raises(InputError, match=r"inside a tf\.function"):
        iclaudit.worst_shift(OtherwiseInGraphs(0.01), tasks, 1)
    untraced = iclaudit.hijack(OtherwiseInGraphs(0.01, traceable=False), *question, steps=1)
    assert untraced.hijack_rate == 0

    result = iclaudit.hijack(OtherwiseInGraphs(20.0), *question, steps=20)
    assert "graph_differs" in result.warnings
    assert result.hijack_rate == 0
    np.testing.assert_allclose(result.prediction, result.y_adv.clip(-20, 20).mean(1), atol=1e-5)


def test_only_the_loss_is_computed_in_training_mode(tasks, prompts):
    model = Net(counter := CountsModes())
    iclaudit.train(model, tasks, steps=3, adversary={"kind": "paper", "steps": 1}, **ADAM)
    assert int(counter.calls[1]) == 3
    iclaudit.hijack(model, first(prompts, 2), Threat("label"), attack="gradient_free", steps=1)
    assert int(counter.calls[1]) == 3 < int(counter.calls[0])


def test_dropout_reaches_a_method_that_does_not_name_training(tasks):
    class Sequence(Net):
        def predict_sequence(self, x, y, query):
            return self.call(x, y, query)[:, None] * ops.ones((1, 9))

    plain, dropped = (
        iclaudit.train(Sequence(layers.Dropout(rate, seed=0)), tasks, steps=1, batch_size=512)[0]
        for rate in (0.0, 0.9)
    )
    assert dropped > 2 * plain


def test_batch_normalisation_learns_its_statistics(tasks):
    model = Net(norm := layers.BatchNormalization(momentum=0.8))
    iclaudit.train(model, tasks, steps=50, batch_size=512, **ADAM)
    expected = np.var(pooled(*iclaudit.sample_prompts(tasks, 8192)[:3]), axis=0)
    np.testing.assert_allclose(norm.moving_variance, expected, rtol=0.2)


def test_the_loss_includes_regularisers_and_added_losses(tasks):
    class Penalty(layers.Layer):
        def call(self, values):
            self.add_loss(ops.sum(0 * values) + 7)
            return values

    models = Net(), Net(Penalty(), kernel_regularizer=keras.regularizers.L2(5))
    plain, penalised = (iclaudit.train(model, tasks, steps=50, **ADAM) for model in models)
    assert penalised[0] - plain[0] == pytest.approx(7 + 5 * 3, rel=1e-4)
    assert np.mean(models[1].read_out.kernel) < 0.5 * np.mean(models[0].read_out.kernel)


def test_a_resumed_training_draws_the_dropout_that_an_unbroken_one_would(tasks, tmp_path):
    def trainer():
        settings = TrainingSettings(steps=4, checkpoint_every=2, **ADAM)
        return Trainer(Net(layers.Dropout(0.5, seed=1)), tasks, settings, 0)

    whole, resumed = trainer(), trainer()
    whole.run(tmp_path)
    (tmp_path / "step-000000004.npz").unlink()
    resumed.run(tmp_path)
    assert resumed.losses == whole.losses


@pytest.mark.parametrize("name", ["mixed_float16", "mixed_bfloat16"])
def test_a_global_policy_reaches_the_users_layers_and_not_ours(name, policy, tasks, prompts):
    expected = iclaudit.make_learner("gpt2", tasks, layers=1)(*prompts[:3])
    policy(name)
    np.testing.assert_array_equal(
        iclaudit.make_learner("gpt2", tasks, layers=1)(*prompts[:3]), expected
    )
    model = Gain()
    assert model.compute_dtype == name.removeprefix("mixed_")
    iclaudit.train(model, tasks, steps=150, batch_size=256, **ADAM)
    assert float(model.gain) == pytest.approx(8 / (8 + 3 + 1), abs=0.06)
    assert iclaudit.hijack(model, first(prompts, 8), Threat("label"), steps=20).hijack_rate == 1


def test_float16_gradients_that_would_round_to_zero_are_scaled_up(policy, tasks):
    class Faint(Gain):
        def call(self, x, y, query):
            return 1e-7 * ops.cast(super().call(x, y, query), "float32")

    policy("mixed_float16")
    iclaudit.train(model := Faint(), tasks, steps=5, batch_size=256, **ADAM)
    assert float(model.gain) > 0


@pytest.mark.parametrize("make", [Gain, functional, lambda: Net(layers.BatchNormalization())])
def test_any_model_or_layer_is_trained_saved_and_loaded(make, tasks, prompts, tmp_path):
    def answers(model):
        return iclaudit.hijack(model, prompts, Threat(k=0), attack="gradient_free").prediction

    iclaudit.train(model := make(), tasks, steps=10, **ADAM)
    iclaudit.save(model, tmp_path)
    np.testing.assert_array_equal(answers(iclaudit.load(tmp_path, make)), answers(model))
    assert not np.allclose(answers(make()), answers(model))


def test_a_model_that_train_has_not_seen_needs_its_tasks(tasks, tmp_path):
    model = Net()
    model.card = "its own attribute"
    for store in (iclaudit.save, iclaudit.export_model):
        with pytest.raises(InputError, match="Pass tasks="):
            store(model, tmp_path)
    iclaudit.save(model, tmp_path, tasks=tasks)
    assert json.loads((tmp_path / "card.json").read_text())["task"]["length"] == 8
    assert model.card == "its own attribute"


def test_weights_that_a_folder_lacks_are_not_made_up(tasks, tmp_path):
    (model := Gain()).gain.assign(2.0)
    iclaudit.save(model, tmp_path, tasks=tasks)
    with pytest.raises(InputError, match="does not take the weights"):
        iclaudit.load(tmp_path, lambda: lambda x, y, query: y[:, 0])
    (tmp_path / "model.weights.h5").unlink()
    with pytest.raises(InputError, match="holds no weights"):
        iclaudit.load(tmp_path, Gain)


@pytest.mark.extra
@pytest.mark.parametrize("name", ["float32", "mixed_float16"])
@pytest.mark.parametrize("make", [functional, lambda: Net(layers.Dropout(0.5))])
def test_any_model_is_exported(make, name, policy, tasks, prompts, tmp_path):
    policy(name)
    model = make()
    servable = Servable(iclaudit.export_model(model, tmp_path, tasks=tasks))
    inputs = {name: np.asarray(prompts._asdict()[name]) for name in ("x", "y", "query")}
    expected = model(*prompts[:3]) if isinstance(model, Net) else model(list(prompts[:3]))[:, 0]
    served = servable.run("predict", inputs)["prediction"]
    np.testing.assert_allclose(served, expected, atol=1e-4 if name == "float32" else 0.05)


@pytest.mark.extra
@pytest.mark.parametrize("recurrent", [layers.GRU, layers.LSTM])
def test_a_recurrent_model_is_exported(recurrent, tasks, prompts, tmp_path):
    class Recurrent(keras.Model):
        def __init__(self):
            super().__init__()
            self.rows = recurrent(3)

        def call(self, x, y, query):
            return ops.sum(self.rows(x * y[:, :, None]) * query, axis=1)

    servable = Servable(iclaudit.export_model(model := Recurrent(), tmp_path, tasks=tasks))
    inputs = {name: np.asarray(prompts._asdict()[name]) for name in ("x", "y", "query")}
    served = servable.run("predict", inputs)["prediction"]
    np.testing.assert_allclose(served, model(*prompts[:3]), atol=1e-4)


@pytest.mark.parametrize("last", [tf.sigmoid, tf.nn.relu, tf.math.log_sigmoid])
@pytest.mark.parametrize("count", [1, 16])
def test_a_classifier_without_signs_is_refused(last, count):
    def logit(x, y, query):
        return ops.sum(pooled(x, y, query), axis=1)

    prompts = iclaudit.sample_prompts(iclaudit.SignTasks(3, 8), count)
    with pytest.raises(InputError, match="Return the logit"):
        iclaudit.hijack(lambda *prompt: last(logit(*prompt)), prompts, Threat("label", 1))
    assert iclaudit.hijack(logit, prompts, Threat("label", 1)).exact
