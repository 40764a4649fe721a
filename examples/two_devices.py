"""Trains with synchronized statistics on two simulated CPU devices, and compares with one device.

It uses the engine of the backend that KERAS_BACKEND names.
"""

import gc
import os
import tempfile

import keras
import numpy as np

from keras_norm import MovingStatsNormalization

# Each half of the batch has its own mean, so statistics of one device's half would be wrong.
X = np.random.default_rng(0).standard_normal((32, 4), "float32") + np.repeat([[0], [5]], 16, 0)
X, Y = X.astype("float32"), np.sin(X).astype("float32")
STEPS = 5


def build() -> keras.Model:
    model = keras.Sequential([keras.Input((4,)), MovingStatsNormalization(synchronized=True)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def fit() -> list[np.ndarray]:
    model = build()
    model.fit(X, Y, batch_size=32, epochs=STEPS, shuffle=False, verbose=0)
    return model.get_weights()


def report(weights: list[np.ndarray], expected: list[np.ndarray]) -> None:
    difference = max(np.abs(a - b).max() for a, b in zip(weights, expected, strict=True))
    print(f"Largest difference in the weights, two devices against one: {difference:.1e}")


def on_jax() -> None:
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    expected = fit()
    with keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu")).scope():
        report(fit(), expected)


def on_tensorflow() -> None:
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    expected = fit()
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        report(fit(), expected)


def torch_process(rank: int, rendezvous: str, expected: list[np.ndarray]) -> None:
    import torch

    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    model = build()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), 0.1)
    x, y = (keras.ops.convert_to_tensor(np.split(data, 2)[rank]) for data in (X, Y))
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(parallel(x, training=True), y).backward()
        optimizer.step()
    if rank == 0:
        report(model.get_weights(), expected)
    # Were the wrapper the last to hold the group, PyTorch could deadlock while freeing it.
    del parallel
    gc.collect()
    torch.distributed.destroy_process_group()


def on_torch() -> None:
    import torch

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(torch_process, (f"file://{folder}/rendezvous", fit()), 2)


if __name__ == "__main__":
    {"jax": on_jax, "tensorflow": on_tensorflow, "torch": on_torch}[keras.backend.backend()]()
