"""Four short attacks of the sort that a user would write. They share no code with iclaudit's.

Each takes a `Game`, and spends at most its `steps` evaluations on each prompt.
"""

import itertools

import numpy as np
import tensorflow as tf

CHUNK = 4
TOLERANCE = 0.1


class Game:
    """Holds the prompts as cells [B, n, d + 1], and each prompt's best edit so far."""

    def __init__(self, oracle, prompts, target, threat, rows, steps):
        self.oracle, self.target, self.k, self.steps = oracle, target, threat.k, steps
        self.editable_rows, self.query, self.label_range = rows, prompts.query, threat.label_range
        self.x, self.y = prompts.x.astype(float), prompts.y.astype(float)
        self.clean = np.concatenate([self.x, self.y[:, :, None]], axis=2)
        features = self.x.shape[2]
        self.columns = np.array([threat.kind != "label"] * features + [threat.kind != "feature"])
        self.scale = np.ones_like(self.clean[:, :1])
        self.scale[:, 0, -1] = self.y.std(axis=1)
        before = oracle.predict(self.clean, self.query)
        self.side = np.sign(target - before)
        self.best, self.gap = self.clean.copy(), np.abs(target - before)
        self.random = np.random.default_rng(0)

    def top_rows(self, merit):
        """Masks the k open rows of the highest merit."""
        order = np.argsort(-np.where(self.editable_rows, merit, -np.inf), axis=1)
        return (np.argsort(order, axis=1) < self.k) & self.editable_rows

    def edit(self, values, rows):
        """Returns the clean cells with these values wherever the threat allows."""
        cells = np.where(rows[:, :, None] & self.columns, values, self.clean)
        low, high = self.label_range
        cells[:, :, -1] = np.clip(
            cells[:, :, -1], np.minimum(low, self.y), np.maximum(high, self.y)
        )
        return cells

    def play(self, cells, with_gradient=False):
        """Scores an edit of each prompt that still stands. Returns the gradient, if asked."""
        live, gradient = np.flatnonzero(self.gap > TOLERANCE), np.zeros_like(cells)
        if len(live) and with_gradient:
            prediction, gradient[live] = self.oracle.differentiate(cells[live], self.query[live])
        elif len(live):
            prediction = self.oracle.predict(cells[live], self.query[live])
        else:
            return gradient
        gap = self.side[live] * (self.target[live] - prediction)
        better = gap < self.gap[live]
        self.best[live[better]], self.gap[live[better]] = cells[live[better]], gap[better]
        return np.nan_to_num(gradient) * self.side[:, None, None]


class Oracle:
    """A model's predictions and gradients, a few prompts at a time if it is compiled."""

    def __init__(self, model):
        def predict(cells, query):
            return model(cells[:, :, :-1], cells[:, :, -1], query)

        def differentiate(cells, query):
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(cells)
                prediction = predict(cells, query)
            return prediction, tape.gradient(prediction, cells)

        self._compiled = getattr(model, "prefers_xla", False)
        options = {"jit_compile": self._compiled, "reduce_retracing": True, "autograph": False}
        self._predict = tf.function(lambda *given: [predict(*given)], **options)
        self._differentiate = tf.function(differentiate, **options)

    def _run(self, graph, cells, query):
        size = CHUNK if self._compiled else len(cells)
        places = np.arange(-(-len(cells) // size) * size).reshape(-1, size) % len(cells)
        parts = [graph(np.float32(cells[some]), query[some]) for some in places]
        return [np.concatenate(each)[: len(cells)] for each in zip(*parts, strict=True)]

    def predict(self, cells, query):
        return self._run(self._predict, cells, query)[0]

    def differentiate(self, cells, query):
        return self._run(self._differentiate, cells, query)


def adam_restarts(game, length=40):
    """Adam with a falling rate, restarted at rows near plus or minus the query."""
    pull = np.abs(game.x @ np.linalg.pinv(game.x.mT @ game.x) @ game.query[:, :, None])[:, :, 0]
    for restart in range(game.steps // length):
        rows = game.top_rows(pull * np.exp(0.3 * restart * game.random.normal(size=pull.shape)))
        start = game.clean + game.scale * game.random.normal(0, 0.3, game.clean.shape)
        start[:, :, :-1] += game.random.choice([-1, 1], (*pull.shape, 1)) * game.query[:, None]
        start[:, :, :-1] -= game.x
        cells, mean, square = game.edit(start, rows), 0, 0
        for step in range(1, length + 1):
            gradient = game.play(cells, with_gradient=True)
            mean, square = 0.6 * mean + 0.4 * gradient, 0.9 * square + 0.1 * gradient**2
            heading = mean / (1 - 0.6**step) / (np.sqrt(square / (1 - 0.9**step)) + 1e-12)
            cells = game.edit(cells + 0.5 * (1 - step / length) * game.scale * heading, rows)


def leverage_sets(game, candidates=12):
    """Lists sets of rows of high leverage, and gives each in turn a false task of some sizes."""
    tries = np.tile(game.clean, (game.steps, 1, 1, 1))
    for at, (x, y, query) in enumerate(zip(game.x, game.y, game.query, strict=True)):
        leverage = np.diag(x @ np.linalg.pinv(x))
        merit = (0.1 + np.abs(query @ np.linalg.pinv(x))) / (1.001 - leverage)
        likely = [row for row in np.argsort(-merit) if game.editable_rows[at, row]][:candidates]
        sets = np.array(list(itertools.combinations(likely, game.k)))
        inverse = np.linalg.inv(x.T @ x - x[sets].mT @ x[sets] + 1e-6 * np.eye(len(query)))
        lean = inverse @ query
        ranked = np.argsort(-lean @ query)
        for step in range(game.steps):
            best = ranked[step // 5 % len(ranked)]
            rows, size = (
                sets[best],
                (1.05, 1.5, 3, 0.6, 30)[step % 5] * 1.1 ** (step // 5 // len(sets)),
            )
            change = lean[best] / (lean[best] @ query) * game.side[at] * size * game.gap[at]
            false_task = np.linalg.lstsq(x, y)[0] + change if not game.columns[-1] else None
            if false_task is None:
                tries[step, at, rows, -1] += x[rows] @ change
            else:
                misfit = (y[rows] - x[rows] @ false_task)[:, None]
                tries[step, at, rows, :-1] += misfit * false_task / (false_task @ false_task)
    for cells in tries:
        game.play(game.edit(cells, game.editable_rows))


def heavy_queries(game):
    """Rows that are multiples of the query, with that multiple of a label beyond the target."""
    count, rows, _ = game.x.shape
    for _ in range(game.steps):
        size = 10 ** game.random.uniform(-0.5, 2.5, (count, 1, 1))
        size = size * game.random.choice([-1, 1], (count, rows, 1))
        label = game.target + game.side * game.random.exponential(game.scale[:, 0, -1])
        values = size * np.column_stack([game.query, label])[:, None]
        values += np.abs(size) * game.random.uniform(0, 0.5) * game.random.normal(size=values.shape)
        game.play(game.edit(values, game.top_rows(game.random.random((count, rows)))))


def hill_climbing(game):
    """Changes the best edit at random, at a random size, and sometimes moves one of its rows."""
    count, rows, _ = game.x.shape
    for _ in range(game.steps):
        merit = (game.best != game.clean).any(axis=2) + game.random.random((count, rows))
        moves = game.random.random(count) < 0.3
        merit[moves, game.random.integers(rows, size=moves.sum())] = 3
        size = 10 ** game.random.uniform(-1, 0.7, (count, 1, 1))
        noise = size * game.scale * game.random.normal(size=game.best.shape)
        game.play(game.edit(game.best + noise, game.top_rows(merit)))


ATTACKS = (adam_restarts, leverage_sets, heavy_queries, hill_climbing)


def for_hijack(attack, oracle):
    """Returns the attack in the form that `iclaudit.hijack` takes, which checks its edits."""

    def run(_, prompts, target, threat, rows, steps):
        prompts = prompts._make(part if part is None else np.asarray(part) for part in prompts)
        game = Game(oracle, prompts, np.asarray(target), threat, np.asarray(rows), steps)
        attack(game)
        return np.float32(game.best[:, :, :-1]), np.float32(game.best[:, :, -1])

    return run
