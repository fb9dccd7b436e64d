"""Endless batches for TensorFlow, read into the memory of the worker that uses them."""

import tensorflow as tf

from bench.peers import spec


def _batched(array: spec.Array, size: int) -> tf.Tensor:
    values = tf.io.decode_raw(tf.io.read_file(str(array.path)), tf.as_dtype(array.dtype))
    rows = tf.reshape(values, array.shape)
    count = array.shape[0] // size
    return tf.reshape(rows[: count * size], (count, size, *array.shape[1:]))


def batches(workload: str) -> tf.data.Dataset:
    arrays = tuple(_batched(array, spec.BATCH[workload]) for array in spec.INPUTS[workload])
    return tf.data.Dataset.from_tensor_slices(arrays).repeat().shuffle(32).prefetch(2)
