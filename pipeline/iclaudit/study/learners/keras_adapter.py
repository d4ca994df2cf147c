"""An adapter that calls any Keras model or layer as a learner, as `fit` and `predict` would."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from iclaudit.study.learners.base import Learner
from iclaudit.support.errors import InputError

# The methods that predict, and so depend on the training mode.
_PREDICTING_METHODS = ("predict_sequence", "predict_queries")
# The other members of the protocols in base.py and many_queries.py.
_CAPABILITIES = (
    "after_prefix",
    "attention",
    "caches_prefix",
    "expecting_gradients",
    "label_weights",
    "preconditioner",
    "queries",
    "short_share",
)


@contextlib.contextmanager
def float32_layers() -> Iterator[None]:
    """Make the Keras layers built within the block float32, whatever the global dtype policy."""
    policy, floatx = keras.config.dtype_policy(), keras.config.floatx()
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(policy)


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """Return a Keras model and every layer inside it, at any depth."""
    # Keras has no public way to do this. `Model.layers` lists only direct children, and a plain
    # `Layer` has no such property, so the layers inside a user's own block would be missed.
    return list(model._flatten_layers())


def _takes_one_list(model: keras.Layer) -> bool:
    """Return whether a Keras model expects `model([x, y, query])` and not `model(x, y, query)`.

    A functional model does.
    """
    try:
        inspect.signature(model.call).bind_partial("x", "y", "query")
    except TypeError:
        return True
    # Three arguments also bind to `call(inputs, training, mask)`, which takes one input.
    names = list(inspect.signature(model.call).parameters)
    return names[1:2] in (["training"], ["mask"])


class _MethodCaller(keras.layers.Layer):  # type: ignore[misc]
    """A Keras layer that runs any method of a wrapped model inside a Keras call.

    Keras then passes `training` down to every layer that the method uses, and clears the layer
    losses of the previous call.
    """

    def __init__(self, model: keras.Layer) -> None:
        super().__init__(autocast=False, dtype="float32", name="learner")
        self.model = model
        self.built = True

    def call(self, *inputs: Any, method: str, training: bool = False) -> Any:
        """Call the wrapped model's `method` on `inputs`, in training or inference mode."""
        if method == "call":
            if _takes_one_list(self.model):
                return self.model(list(inputs), training=training)
            return self.model(*inputs, training=training)
        function = getattr(self.model, method)
        if "training" in inspect.signature(function).parameters:
            return function(*inputs, training=training)
        return function(*inputs)


class KerasLearner:
    """A wrapper that gives a Keras model's float32 predictions, in training or inference mode.

    Public attributes that the wrapper lacks are read from the model.

    Args:
        model: A model or layer. It is called with `(x, y, query)`, or with a list of the three if
            it takes one input.
        training: Whether dropout is on and batch normalisation updates its statistics.
    """

    def __init__(self, model: keras.Layer, *, training: bool = False) -> None:
        self.keras_model, self._training = model, training
        self._caller = _MethodCaller(model)
        # An `isinstance` check against a protocol ignores `__getattr__`, so these are copied.
        for name in _CAPABILITIES:
            if hasattr(model, name):
                setattr(self, name, getattr(model, name))
        for name in _PREDICTING_METHODS:
            if hasattr(model, name):
                setattr(self, name, functools.partial(self._run, name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `copy` looks these up before `keras_model` is set.
            raise AttributeError(name)
        return getattr(self.keras_model, name)

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Return the Keras model's float32 predictions [B] for a batch of prompts."""
        prediction = self._run("call", x, y, query)
        return prediction[:, 0] if prediction.shape[1:] == (1,) else prediction

    def _run(self, method: str, *inputs: Any) -> tf.Tensor:
        """Call the Keras model's `method` on `inputs`, and cast the result to float32.

        Raises:
            InputError: If the model rejects the inputs. The message gives the innermost cause.
        """
        try:
            output = self._caller(*inputs, method=method, training=self._training)
            return tf.cast(output, tf.float32)
        except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
            # Each enclosing Keras layer wraps the message in its own name and arguments, and
            # marks the cause only by ANSI codes for bold. Keras raises the new error `from None`,
            # so the text is our only handle on the cause. Without the codes, all of it is shown.
            cause = str(error).rpartition("\x1b[1m")[2].partition("\x1b[0m")[0]
            raise InputError(
                f"The model {type(self.keras_model).__name__} raised {type(error).__name__}: "
                f"{' '.join(cause.split()):.400}"
            ) from error

    def layer_loss(self) -> tf.Tensor:
        """Return the sum of the model's regularisers and of the latest call's `add_loss` terms."""
        losses = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in self.keras_model.losses]
        return tf.add_n([tf.zeros([]), *losses])

    def create_weights(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> None:
        """Create the Keras model's weights, by calling each of its predicting methods once.

        A Keras layer makes its weights on first use, and each method may use different layers.

        Args:
            x: The features of any sample prompts, [B, n, d].
            y: Their labels, [B, n].
            query: Their queries, [B, d].
        """
        self(x, y, query)
        if hasattr(self, "predict_sequence"):
            self.predict_sequence(x, y, query)
        if hasattr(self, "predict_queries"):
            self.predict_queries(x, y, query[:, None], tf.fill(y.shape[:1], y.shape[1]))


def unwrapped(learner: Learner) -> Any:
    """Return the Keras model inside a `KerasLearner`, or any other learner unchanged."""
    return learner.keras_model if isinstance(learner, KerasLearner) else learner
