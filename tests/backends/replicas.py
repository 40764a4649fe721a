"""Two replicas on each framework's own engine, against one device on the whole batch.

Run as a program, because the devices must be set up before anything else.
"""

import datetime
import gc
import os
import sys
import tempfile
from unittest import mock

import keras
import numpy as np

import keras_norm
from keras_norm import MovingStatsNormalization
from tests import reference
from tests.support import BACKEND, array, assert_close, gradients, normal

SHAPE = (10, 6, 3)
_rng = np.random.default_rng(0)
X, DY = normal(_rng, SHAPE, SHAPE)
X += np.arange(10, dtype="float32")[:, None, None]
MASK = _rng.random(SHAPE[:2]) < 0.8
HALF_MASKED = MASK & (np.arange(10) < 5)[:, None]

# The first replica's share of the examples, the data's offset, a mask, and the layer's options.
CASES = [
    (5, 0, None, {}),
    (7, 1e5, MASK, {"activation": "relu", "unbiased_moving_variance": True}),
    (10, 1e5, None, {"renorm": True, "renorm_clipping": {"dmax": 3}}),
    (5, 1e5, HALF_MASKED, {"axis": (1, 2)}),
    (4, 1e5, MASK, {"virtual_batch_size": 3, "renorm": True, "renorm_clipping": {"dmax": 3}}),
    (10, 0, None, {"virtual_batch_size": 4}),
]


def make(**options):
    layer = MovingStatsNormalization(gamma_initializer=keras.initializers.Constant(2), **options)
    layer.build((None, *SHAPE[1:]))
    return layer


def step(layer, x, dy, mask):
    """The output, the three gradients and the next state."""
    state = [variable.value for variable in layer.non_trainable_variables]

    def call(x, gamma, beta):
        return layer.stateless_call([gamma, beta], state, x, training=True, mask=mask)

    inputs = x, layer.gamma.value, layer.beta.value
    y, next_state = call(*inputs)
    return y, *gradients(lambda *v: call(*v)[0], inputs, dy), *next_state


def on_one_device(offset, mask, options):
    x, dy = map(keras.ops.convert_to_tensor, (X + np.float32(offset), DY))
    with keras_norm.unreplicated():
        return [array(result) for result in step(make(**options), x, dy, mask)]


def shard(split, rank, offset=0, mask=None):
    own = slice(split) if rank == 0 else slice(split, None)
    arrays = X + np.float32(offset), DY, mask
    return [None if a is None else keras.ops.convert_to_tensor(a[own]) for a in arrays]


def compare(replicas, expected):
    """`replicas` holds each replica's results of `step`."""
    for i, (*parts, wanted) in enumerate(zip(*replicas, expected, strict=True)):
        parts = [array(part) for part in parts]
        if i >= 4:
            np.testing.assert_array_equal(parts[0], parts[1])
        assert_close(np.concatenate(parts) if i < 2 else sum(parts) if i < 4 else parts[0], wanted)


def check_unsynchronized(split, states):
    """Each replica's moving statistics follow the size-weighted average of the shards'."""
    moments = [reference.moments(part, (0, 1)) for part in (X[:split], X[split:])]
    for i in range(2):
        np.testing.assert_array_equal(array(states[0][i]), array(states[1][i]))
        assert_close(states[0][i], sum(m[i] * m[2] for m in moments).ravel() / 60)


def fitted(**options):
    model = keras.Sequential([keras.Input(SHAPE[1:]), MovingStatsNormalization(**options)])
    model.compile("sgd", "mse")
    model.fit(X, DY, batch_size=10, epochs=2, shuffle=False, verbose=0)
    return model


def check_fit(model, expected):
    for actual, wanted in zip(model.get_weights(), expected, strict=True):
        assert_close(actual, wanted)


def three_layers_fitted(synchronized=False, processes=1):
    x, y = X[:8].reshape(-1, 6), DY[:8].reshape(-1, 6)
    norm = MovingStatsNormalization(name="bn", activation="silu", synchronized=synchronized)
    others = keras_norm.CrossMapNormalization(), keras_norm.ScaleShift()
    model = keras.Sequential([keras.Input((6,)), norm, *others])
    model.compile("sgd", "mse")
    model.fit(x, y, batch_size=48 // processes, epochs=2, shuffle=False, verbose=0)
    return model


def check_model_parallel(expected, processes=1):
    """A rule for all of a layer's weights, on a mesh with both devices along either axis."""
    for shape in (1, 2), (2, 1):
        mesh = keras.distribution.DeviceMesh(shape, ("batch", "model"))
        rules = keras.distribution.LayoutMap(mesh)
        rules[".*bn/.*"] = ("model",)
        with keras.distribution.ModelParallel(
            layout_map=rules, batch_dim_name="batch", auto_shard_dataset=False
        ).scope():
            check_fit(
                three_layers_fitted(True, processes) if shape[0] > 1 else three_layers_fitted(),
                expected,
            )


def on_jax():
    import jax

    expected = fitted().get_weights()
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    batch, everywhere = jax.P("batch"), jax.P()
    for _, offset, mask, options in CASES[:2] + CASES[3:5]:
        wanted, layer = on_one_device(offset, mask, options), make(synchronized=True, **options)
        data = jax.device_put(shard(10, 0, offset, mask), jax.NamedSharding(mesh, batch))
        call = jax.jit(lambda *data, layer=layer: step(layer, *data))
        calls = [call]
        if "virtual_batch_size" not in options:
            specs = (batch, batch, *[everywhere] * (len(wanted) - 2))
            calls.append(jax.jit(jax.shard_map(call, mesh=mesh, in_specs=batch, out_specs=specs)))
        for call in calls:
            for actual, value in zip(call(*data), wanted, strict=True):
                assert_close(actual, value)

    large = normal(_rng, (32768, 32))
    sharded = jax.device_put(large, jax.NamedSharding(mesh, batch))
    truth = reference.batch_norm(large, np.ones(32), np.zeros(32), (0,))
    assert_close(keras_norm.ops.batch_norm(sharded), truth)
    assert_close(jax.jit(keras_norm.ops.batch_norm, out_shardings=sharded.sharding)(large), truth)

    with keras.distribution.DataParallel(devices=keras.distribution.list_devices()).scope():
        model = fitted(synchronized=True)
        assert len(model.layers[0].moving_mean.value.devices()) == 2
        check_fit(model, expected)
    check_model_parallel(three_layers_fitted().get_weights())


def on_tensorflow():
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def shards(split, *others):
        return strategy.experimental_distribute_values_from_function(
            lambda context: shard(split, context.replica_id_in_sync_group, *others)
        )

    for split, offset, mask, options in CASES:
        with strategy.scope():
            layer = make(synchronized=True, **options)
        results = strategy.run(lambda *data, f=layer: step(f, *data), shards(split, offset, mask))
        compare(strategy.experimental_local_results(results), on_one_device(offset, mask, options))

    for split in (7, 10):
        with strategy.scope():
            layer = make()
        call = tf.function(lambda x, f=layer: strategy.run(lambda x: f(x, training=True), (x,)))
        call(shards(split)[0])
        values = (variable.value.values for variable in layer.non_trainable_variables)
        check_unsynchronized(split, list(zip(*values, strict=True)))

    expected = fitted().get_weights()
    with strategy.scope():
        check_fit(fitted(synchronized=True), expected)


def on_torch(rank, rendezvous):
    import torch
    from torch import distributed

    def everyone(results):
        gathered = [None, None]
        distributed.all_gather_object(gathered, [array(result) for result in results])
        return gathered

    expected = fitted().get_weights()
    alone, limit = three_layers_fitted().get_weights(), datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", rendezvous, limit, rank=rank, world_size=2)
    for split, offset, mask, options in CASES:
        with mock.patch.object(
            distributed, "all_reduce", wraps=distributed.all_reduce
        ) as collective:
            results = step(make(synchronized=True, **options), *shard(split, rank, offset, mask))
        # `step` goes forward twice and backward once. Ghost batches first exchange their sizes.
        assert collective.call_count == (5 if "virtual_batch_size" in options else 3)
        compare(everyone(results), on_one_device(offset, mask, options))

    # Without `synchronized`, the ranks may call other layers, or none.
    with mock.patch.object(distributed, "all_reduce") as collective:
        layer = make()
        for _ in range(1 + rank):
            layer(X + 100 * rank, training=True)
        assert_close(layer.moving_mean, X.mean((0, 1)) + 100 * rank)
        if rank == 0:
            with keras_norm.unreplicated():
                make(synchronized=True)(X, training=True)
    assert not collective.called

    parallel = torch.nn.parallel.DistributedDataParallel(
        keras.Sequential([keras.Input(SHAPE[1:]), MovingStatsNormalization()])
    )
    for _ in range(2):  # PyTorch itself exchanges its buckets in the second step.
        parallel(torch.tensor(X), training=True).sum().backward()
    with parallel.no_sync():
        for _ in range(2 * rank):
            parallel(torch.tensor(X), training=True).sum().backward()
    with parallel.join():
        for _ in range(1 + rank):
            parallel(torch.tensor(X), training=True).sum().backward()
    # `join` copies rank 1's weights. The warm-up is none of them, and counts each rank's steps.
    assert array(parallel.module.layers[0].update_count) == 3 + 3 * rank
    assert_close(parallel.module.layers[0].moving_mean, X.mean((0, 1)))
    if hasattr(keras.src.backend.distribution_lib, "activate_dtensor_promotion"):
        check_model_parallel(alone, processes=2)

    model = keras.Sequential([keras.Input(SHAPE[1:]), MovingStatsNormalization(synchronized=True)])
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), 0.01)
    x, target, _ = shard(5, rank)
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(parallel(x, training=True), target).backward()
        optimizer.step()
    check_fit(model, expected)
    # Were the wrapper the last to hold the group, PyTorch could deadlock while freeing it.
    del parallel
    gc.collect()
    distributed.destroy_process_group()


if __name__ == "__main__":
    if BACKEND == "torch":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        with tempfile.TemporaryDirectory() as folder:
            rendezvous = f"file://{folder}/rendezvous"
            sys.modules["torch"].multiprocessing.start_processes(
                on_torch, (rendezvous,), 2, start_method="fork"
            )
    else:
        {"jax": on_jax, "tensorflow": on_tensorflow}[BACKEND]()
    print("replicas agree")
