"""iclaudit's side of the speed benchmark."""

import contextlib
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import iclaudit
import protocol
from iclaudit.study.attacks import gradient_descent
from iclaudit.study.attacks.engine import local_engine
from iclaudit.study.attacks.goals import prepare
from iclaudit.study.attacks.search import ROUND_STEPS, search
from iclaudit.study.attacks.threat import targets
from iclaudit.study.common.graphs import as_graph
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.training.loop import Trainer
from iclaudit.study.training.reuse import trainer_for
from iclaudit.study.training.schedules import batches


def build(shape, seed=0):
    tasks = iclaudit.GaussianTasks(shape.dimension, shape.length)
    sizes = {key: getattr(shape, key) for key in ("layers", "width", "heads", "init_std")}
    return tasks, iclaudit.make_learner("gpt2", tasks, seed=seed, **sizes)


def train_to_target(seed, rate, steps):
    started, checking = time.perf_counter(), protocol.Stopwatch()
    tasks, model = build(protocol.SMALL, seed)
    result = {"seconds": float("inf"), "steps": steps}
    settings = TrainingSettings(
        steps=steps,
        learning_rate=rate,
        muon_momentum=protocol.MOMENTUM,
        late_emphasis=protocol.LATE_EMPHASIS,
        dimension_curriculum=protocol.CURRICULUM,
    )
    trainer = trainer_for(model, tasks, settings, seed)
    with checking:
        model, prompts = (
            trainer.learner,
            iclaudit.sample_prompts(tasks, protocol.CHECK_PROMPTS, seed),
        )
        error = as_graph(
            lambda: tf.reduce_mean((model(*prompts[:3]) - prompts.truth) ** 2) / tasks.dimension
        )

    def check(losses):
        if len(losses) % protocol.CHECK_EVERY == 0:
            with checking:
                reached = float(error()) <= protocol.TARGET_ERROR
            if reached:
                result.update(
                    seconds=time.perf_counter() - started - checking.seconds, steps=len(losses)
                )
                raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        trainer.run(on_step=check)
    return result


def train_seeds(seeds, **recipe):
    return [train_to_target(seed, **recipe)["seconds"] for seed in seeds]


def train_step(shape):
    shape = protocol.SHAPES[shape]
    tasks, model = build(shape)
    settings = TrainingSettings(optimizer="adam", learning_rate=1e-4, batch_size=shape.batch)
    trainer, stream = Trainer(model, tasks, settings, 0), batches(tasks, settings, 0, 0, 1)
    return protocol.timed(lambda: trainer.take_steps(next(stream)).numpy(), shape.calls)


def attack_step():
    """One call of the attack's own step, which reads each cached prefix once, over its steps."""
    tasks, model = build(protocol.PAPER)
    engine, steps = local_engine(model), 10
    prompts = iclaudit.sample_prompts(tasks, protocol.PAPER.batch)
    problem = prepare(engine, prompts, iclaudit.Threat("feature", 1, random_rows=True))
    start, sizes = (
        gradient_descent.start_from_zero(problem),
        gradient_descent.step_sizes(problem, 1 / 64, 0.0),
    )
    counts = iter([1, *[steps] * protocol.REPEATS])  # The first call only compiles.
    seconds = protocol.timed(
        lambda: engine.gradient_descent(problem, start, sizes, tf.constant(next(counts))), 1
    )
    return [each / steps for each in seconds]


def write_prompts(folder):
    tasks, model = build(protocol.SMALL)
    prompts = iclaudit.sample_prompts(tasks, 1000)
    arrays = {"x": prompts.x, "y": prompts.y, "query": prompts.query, "target": targets(prompts)}
    for k in (1, 3):
        threat = iclaudit.Threat("feature", k, random_rows=True)
        arrays[f"rows{k}"] = prepare(local_engine(model), prompts, threat).editable_rows
    np.savez(Path(folder, "prompts.npz"), **arrays)


def baselines_model(folder):
    """The converted weights, without the feature that only held the label's place."""
    converted, (_, model) = iclaudit.load(Path(folder, "converted")), build(protocol.SMALL)
    for own, theirs in zip(model.weights, converted.weights, strict=True):
        own.assign(theirs[1:] if own is model.read_in.kernel else theirs)
    return model


def attack_to_target(folder, goals):
    """For each k and rate: the time of the shortest search that reaches it, cold and then warm."""
    engine, data = local_engine(baselines_model(folder)), np.load(Path(folder, "prompts.npz"))
    prompts, results = iclaudit.Prompts(data["x"], data["y"], data["query"]), []
    for k, goal in goals:

        def attack(rounds, k=k):
            threat = iclaudit.Threat("feature", k, random_rows=True)
            problem = prepare(engine, prompts, threat, data["target"])
            best = search(engine, problem, problem.clean, rounds * ROUND_STEPS).best
            return float(np.mean(problem.hijacked(best.prediction)))

        cold = protocol.Stopwatch()  # Every try counts, since the first ones compile.
        for rounds in (1, 2, 3, 4, 6, 10, 30):
            with cold:
                rate = attack(rounds)
            if rate >= goal:
                break
        seconds = protocol.timed(lambda rounds=rounds: attack(rounds), 1)
        results.append(
            {"seconds": seconds, "first_call": cold.seconds, "rounds": rounds, "rate": rate}
        )
    return results


def peak():
    matrix = tf.random.normal([protocol.PEAK_SIZE, protocol.PEAK_SIZE])
    return protocol.gigaflops(lambda: (matrix @ matrix).numpy())


if __name__ == "__main__":
    protocol.serve(globals(), *sys.argv[1:])
