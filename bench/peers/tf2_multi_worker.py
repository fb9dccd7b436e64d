"""TF2 MultiWorkerMirroredStrategy: synchronous workers that all-reduce their gradients."""

import json
import os

import tensorflow as tf

from bench.peers import spec, tf2_step, tf_data
from bench.peers.task import Task


def main(task: Task) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(task.threads)
    tf.config.threading.set_inter_op_parallelism_threads(2)
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": task.cluster, "task": {"type": "worker", "index": task.index}}
    )
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    steps = tf2_step.build(strategy, task)
    batches = None
    if task.workload in spec.INPUTS:
        # The data is endless and local, so a plain iterator will do: a distributed one
        # would add a collective to every step.
        batches = iter(tf_data.batches(task.workload))
    for _ in range(task.steps // task.steps_per_call):
        steps(batches)


if __name__ == "__main__":
    main(Task.from_argv())
