"""TF1 between-graph replication: one ps, asynchronous workers, worker 0 as chief."""

import time

import tensorflow.compat.v1 as tf

from bench.peers import spec, tf_data, tf_models
from bench.peers.task import Progress, Task


def optimizer(workload: str) -> tf.train.Optimizer:
    if workload == "toy":
        return tf.train.GradientDescentOptimizer(1e-4)
    if workload == "ctr":
        return tf.train.AdagradOptimizer(0.05, initial_accumulator_value=0.1)
    return tf.train.AdamOptimizer(1e-3)


def wait_for_chief(target: str, config: tf.ConfigProto) -> None:
    """Spares a worker that is ready before the chief the 30 s that TensorFlow would sleep."""
    missing = tf.report_uninitialized_variables()
    with tf.Session(target, config=config) as session:
        while session.run(missing).size:
            time.sleep(0.1)


def train(task: Task, target: str, config: tf.ConfigProto) -> None:
    device = f"/job:worker/task:{task.index}"
    config.device_filters.extend(["/job:ps", device])
    batch = ()
    if task.workload in spec.INPUTS:
        with tf.device(device):
            iterator = tf.data.make_initializable_iterator(tf_data.batches(task.workload))
            batch = iterator.get_next()
        # Every worker runs this collection each time it makes a session.
        tf.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS, iterator.initializer)
    with tf.device(tf.train.replica_device_setter(ps_tasks=1, worker_device=device)):
        global_step = tf.train.get_or_create_global_step()
        loss = tf_models.build(task.workload, task.tables)(*batch)
        step = optimizer(task.workload).minimize(loss, global_step)

    if task.index > 0:
        wait_for_chief(target, config)
    progress = Progress()
    with tf.train.MonitoredTrainingSession(
        master=target,
        is_chief=task.index == 0,
        save_checkpoint_secs=None,
        save_summaries_steps=None,
        save_summaries_secs=None,
        log_step_count_steps=None,
        config=config,
    ) as session:
        for _ in range(task.steps):
            session.run(step)
            progress.add()


def main(task: Task) -> None:
    tf.disable_eager_execution()
    config = tf.ConfigProto(
        intra_op_parallelism_threads=task.threads, inter_op_parallelism_threads=2
    )
    server = tf.train.Server(task.cluster, task.role, task.index, config=config)
    if task.role == "ps":
        server.join()
    else:
        train(task, server.target, config)


if __name__ == "__main__":
    main(Task.from_argv())
