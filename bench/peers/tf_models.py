"""The workloads in TensorFlow. Building one makes its variables and returns its loss function."""

import math
from collections.abc import Callable
from itertools import pairwise

import tensorflow as tf

from bench.ctr_data import COLUMNS, FLOATS, IDS
from bench.peers import spec

Function = Callable[..., tf.Tensor]


def _uniform(shape: list[int], limit: float) -> tf.Variable:
    return tf.Variable(lambda: tf.random.uniform(shape, -limit, limit))


def _layer(*shape: int) -> tuple[tf.Variable, tf.Variable]:
    limit = math.prod(shape[:-1]) ** -0.5
    return _uniform(list(shape), limit), _uniform([shape[-1]], limit)


def _dense_stack(*widths: int) -> Function:
    layers = [_layer(inputs, outputs) for inputs, outputs in pairwise(widths)]

    def apply(x: tf.Tensor) -> tf.Tensor:
        for kernel, bias in layers[:-1]:
            x = tf.nn.relu(tf.nn.bias_add(tf.matmul(x, kernel), bias))
        kernel, bias = layers[-1]
        return tf.nn.bias_add(tf.matmul(x, kernel), bias)

    return apply


def _classifier(network: Function) -> Function:
    def loss(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        logits = network(tf.cast(images, tf.float32) / 255.0)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    return loss


def _toy() -> Function:
    a, b = _uniform([2], 1.0), _uniform([2], 1.0)
    return lambda: tf.reduce_mean(tf.square(a + b - 100.0))


def _cnn() -> Function:
    convolutions = [_layer(3, 3, 1, 32), _layer(3, 3, 32, 64)]
    head = _dense_stack(7 * 7 * 64, 128, 10)

    def network(x: tf.Tensor) -> tf.Tensor:
        x = tf.reshape(x, [-1, 28, 28, 1])
        for kernel, bias in convolutions:
            x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias))
            x = tf.nn.max_pool2d(x, 2, 2, "VALID")
        return head(tf.reshape(x, [-1, 7 * 7 * 64]))

    return _classifier(network)


def _lookup(table: tf.Variable, ids: tf.Tensor) -> tf.Tensor:
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        # Gathering sparse gradients fails unless all replicas have the same number of rows.
        rows = tf.nn.embedding_lookup(table, ids)
    else:
        # Only distinct rows, and their summed gradients, cross the network.
        distinct, positions = tf.unique(tf.reshape(ids, [-1]))
        rows = tf.gather(tf.nn.embedding_lookup(table, distinct), positions)
    return tf.reshape(rows, [spec.BATCH["ctr"], -1])


def _ctr(fused: bool) -> Function:
    sizes = [COLUMNS * IDS] if fused else [IDS] * COLUMNS
    tables = [_uniform([size, spec.EMBEDDING_DIM], 0.05) for size in sizes]
    head = _dense_stack(FLOATS + COLUMNS * spec.EMBEDDING_DIM, 256, 128, 1)

    def loss(labels: tf.Tensor, floats: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        columns = [ids + tf.range(COLUMNS) * IDS] if fused else tf.unstack(ids, axis=1)
        embedded = [_lookup(table, column) for table, column in zip(tables, columns)]
        logits = tf.squeeze(head(tf.concat([floats, *embedded], axis=1)), axis=1)
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))

    return loss


def build(workload: str, tables: str) -> Function:
    return {
        "toy": _toy,
        "mlp": lambda: _classifier(_dense_stack(784, 512, 256, 10)),
        "cnn": _cnn,
        "ctr": lambda: _ctr(tables == "fused"),
    }[workload]()
