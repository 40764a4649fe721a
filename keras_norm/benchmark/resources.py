"""The memory of a layer and of a whole training step, and the cost of the kernels' first call."""

import gc
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import keras

import keras_norm
from keras_norm.benchmark import contenders, frameworks, layers, networks
from keras_norm.benchmark.cases import BATCH_NORM, CROSS_MAP, Case
from keras_norm.benchmark.timing import Row

COLD = "compiling the kernels"
_BATCH = 11  # No weight has this length, so it tells activations from weights.
_FIRST_CALLS = """
import time, keras, keras_norm
def seconds(rows, implementation="auto"):
    x = keras.ops.ones((rows, 64))
    start = time.process_time()
    loss = lambda x: keras.ops.sum(keras_norm.ops.batch_norm(x, implementation=implementation))
    keras.ops.convert_to_numpy(keras_norm.backends.current().gradients(loss, x)[0])
    return time.process_time() - start
seconds(2, "portable")
print(seconds(32768) - seconds(32769))
"""


def _resident(field: str) -> int:
    gc.collect()
    time.sleep(0.2)  # JAX frees in the background.
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def _memory() -> list[Row]:
    """Resident pages, in multiples of an input so large that freed tensors leave the process."""
    rows = []
    for layer in (BATCH_NORM, CROSS_MAP):
        activation = "relu" if layer == BATCH_NORM else None
        case = Case(layer, (64, 64, 64, 64), layer=layer, activation=activation, eager=True)
        (x, dy, _), size = layers.tensors(case), case.input_bytes
        for name, subject in contenders.subjects(case).items():
            run = frameworks.prepare(
                subject, x, dy, backward=True, eager=frameworks.BACKEND == "torch"
            )
            run()
            frameworks.prepare(subject, x, dy, backward=True, eager=True)()
            before = _resident("VmRSS")
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            run()
            peak = _resident("VmHWM") - before
            before = _resident("VmRSS")
            recorded = frameworks.record(subject, x)
            float(recorded[0][0, 0, 0, 0] > 0)  # Waits for it.
            kept = _resident("VmRSS") - before - size
            del recorded
            rows.append(
                {
                    "group": "memory",
                    "case": f"{layer}, {case}",
                    "contender": name,
                    "kept beside x and y": kept / size,
                    "peak beside x and dy": peak / size,
                }
            )
    return rows


def memory(_: Namespace) -> list[Row]:
    """In a new process, because a heap that other suites have grown would hide the tensors."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_memory).result()


def _bytes_kept(model: keras.Model) -> int:
    """What a training step holds for its backward pass, as the framework itself accounts for it.

    That is the tensors that PyTorch saves, and those that the backward part of TensorFlow's graph
    reads from the forward part. XLA recomputes as it likes, so on JAX it is the scratch memory of
    the compiled step.
    """
    subject = frameworks.of_layers([model], training=True)
    inputs = (keras.ops.ones((_BATCH, *model.input_shape[1:])),)
    dy = keras.ops.ones((_BATCH, networks.CLASSES))
    if frameworks.BACKEND == "jax":
        import jax

        step = jax.jit(frameworks.step(subject, backward=True))
        compiled = step.lower(inputs, dy, subject.parameters, subject.state).compile()
        return compiled.memory_analysis().temp_size_in_bytes
    sizes = {}
    if frameworks.BACKEND == "torch":
        import torch

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.shape[:1] == (_BATCH,):
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            frameworks.record(subject, inputs)
        return sum(sizes.values())
    import tensorflow as tf

    def trace(x: tf.Tensor) -> None:
        graph = tf.compat.v1.get_default_graph()
        pull_back = frameworks.record(subject, (x,))[2]
        forward = set(graph.get_operations())
        pending, backward = [gradient.op for gradient in pull_back(dy)], set()
        while pending:
            operation = pending.pop()
            if operation in backward or operation.type in ("Shape", "ShapeN", "Size", "ZerosLike"):
                continue
            backward.add(operation)
            for tensor in operation.inputs:
                if tensor.op not in forward:
                    pending.append(tensor.op)
                elif tensor.shape[:1] == (_BATCH,):
                    while tensor.op.type in ("Identity", "IdentityN", "StopGradient", "Reshape"):
                        tensor = tensor.op.inputs[tensor.value_index]  # The same memory.
                    sizes[tensor.name] = tensor.shape.num_elements() * tensor.dtype.size

    with frameworks.as_in_fit():
        tf.function(trace, autograph=False).get_concrete_function(*inputs)
    return sum(sizes.values())


def model_memory(options: Namespace) -> Iterator[Row]:
    for name in options.networks:
        stock = networks.build(name, options.pixels)
        models = {contenders.OURS: keras_norm.convert(stock, fuse=True), contenders.STOCK: stock}
        for contender, model in models.items():
            kept = _bytes_kept(model) / _BATCH / 1e6
            yield {"group": name, "contender": contender, "MB for each example": kept}


def start_up(_: Namespace) -> Iterator[Row]:
    """What the first forward and backward call adds, with an empty cache and then a full one."""
    with tempfile.TemporaryDirectory() as cache:
        for case in (COLD, "loading cached kernels"):
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
            printed = subprocess.check_output([sys.executable, "-c", _FIRST_CALLS], env=environment)
            yield {"group": "start-up", "case": case, "CPU seconds": float(printed)}
