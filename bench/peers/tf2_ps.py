"""TF2 ParameterServerStrategy: one ps, asynchronous workers, and a ClusterCoordinator."""

from collections import deque

import tensorflow as tf

from bench.peers import spec, tf_data
from bench.peers.task import Task


def serve(task: Task) -> None:
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=task.threads, inter_op_parallelism_threads=2
    )
    tf.distribute.Server(task.cluster, task.role, task.index, "grpc", config).join()


def coordinate(task: Task) -> None:
    from bench.peers import tf2_step  # Loads Keras, which the servers do not need.

    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(task.cluster), task_type="chief", task_id=0, rpc_layer="grpc"
    )
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    steps = tf2_step.build(strategy, task)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    batches = None
    if task.workload in spec.INPUTS:
        dataset = tf.function(lambda: tf_data.batches(task.workload))
        batches = iter(coordinator.create_per_worker_dataset(dataset))

    queued: deque[tf.distribute.coordinator.RemoteValue] = deque()
    for _ in range(task.steps * task.workers // task.steps_per_call):
        queued.append(coordinator.schedule(steps, args=(batches,)))
        if len(queued) > 4 * task.workers:
            queued.popleft().get()
    coordinator.join()


def main(task: Task) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(task.threads)
    tf.config.threading.set_inter_op_parallelism_threads(2)
    if task.role == "chief":
        coordinate(task)
    else:
        serve(task)


if __name__ == "__main__":
    main(Task.from_argv())
