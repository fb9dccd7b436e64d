"""The training function that both TF2 strategies run."""

from collections.abc import Callable, Iterator

import tensorflow as tf
from tf_keras.optimizers import legacy

from bench.peers import tf_models
from bench.peers.task import PROGRESS, Task


def _optimizer(workload: str) -> legacy.Optimizer:
    """The legacy classes update a variable, densely or sparsely, in one fused kernel."""
    if workload == "toy":
        return legacy.SGD(1e-4)
    if workload == "ctr":
        return legacy.Adagrad(0.05, initial_accumulator_value=0.1)
    return legacy.Adam(1e-3)


def build(strategy: tf.distribute.Strategy, task: Task) -> Callable[[Iterator | None], None]:
    """Returns a tf.function that makes several steps and logs them on the worker that ran it."""
    with strategy.scope():
        loss_of = tf_models.build(task.workload, task.tables)
        optimizer = _optimizer(task.workload)
        updates = optimizer.iterations

    def step(*batch: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = loss_of(*batch) / strategy.num_replicas_in_sync
        variables = tape.watched_variables()
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    @tf.function
    def steps(batches: Iterator | None) -> None:
        for _ in tf.range(task.steps_per_call):
            strategy.run(step, args=() if batches is None else next(batches))
        with tf.control_dependencies([updates.read_value()]):
            now = tf.strings.as_string(tf.timestamp(), precision=4)
        tf.print(tf.strings.join([PROGRESS, now, str(task.steps_per_call)], separator=" "))

    return steps
