"""Each unpublished name of a framework still means what we take it for."""

import gc

import keras
import numpy as np
import pytest

from keras_norm.backends import keras_compat
from keras_norm.models import compat as structure
from tests.support import array, on_cpu


def test_keras():
    seen = []

    class Watcher(keras.Layer):
        def call(self, x):
            seen.append(keras_compat.is_inferring_shapes())
            return x

    layer = Watcher()
    layer.built = True
    layer(keras.Input((2,))), layer(np.ones((1, 2)))
    assert (seen[0], seen[-1]) == (True, False)

    with keras.StatelessScope():
        assert keras_compat.in_stateless_scope()
    assert not keras_compat.in_stateless_scope()

    masked = keras.layers.Masking()(np.array([[[0.0], [1.0]]]))
    assert array(keras_compat.mask_of(masked)).tolist() == [[0, 1]]
    assert keras_compat.mask_of(masked * 2) is None


@pytest.mark.backends("torch")
def test_how_keras_lists_pytorchs_parameters():
    seen = []

    class Watcher(keras.layers.Dense):
        @property
        def variables(self):
            seen.append(keras_compat.is_listing_torch_parameters())
            return super().variables

    layer, extra = Watcher(2), keras.Variable(1.0, name="extra")
    layer.build((None, 3))
    assert len(layer.variables) == 2 and (any(seen), seen[-1]) == (True, False)
    keras_compat.register_with_torch(layer, [extra])
    assert any(parameter is extra.value for parameter in layer.parameters())
    keras_compat.set_own_value(extra, layer.bias.value)
    assert extra.value is layer.bias.value


def test_the_structure_of_a_keras_model():
    norm, x = keras.layers.BatchNormalization(1), keras.Input((2, 3))
    y = norm(norm(x))
    model, stack = keras.Model(x, y), keras.Sequential([keras.Input((2,)), keras.layers.ReLU()])
    assert structure.sublayers(model)[-1] is norm
    assert (structure.origin(y).operation, structure.origin(y).node_index) == (norm, 1)
    assert structure.nodes_by_depth(model)[0] == structure.nodes_of(norm)[1:]
    assert structure.retraced(model).operations == model.operations
    assert structure.functional_of(stack).outputs == stack.outputs
    assert list(structure.build_shapes(norm)) == [(None, 2, 3)]
    assert structure.reduced_axes(norm) == (0, 2)
    model.compile(loss="mse", loss_weights=[0.5])
    assert structure.compiled_loss_weights(model) == [0.5]
    structure.set_own_flags(model, False, keras.DTypePolicy("float16"))
    assert (model.trainable, model.compute_dtype, norm.trainable) == (False, "float16", True)
    assert vars(model)[structure.TRAINABLE_FLAG] is False
    assert callable(getattr(model, structure.RUN_GRAPH))
    assert not structure.in_tensorflow_remat()


@pytest.mark.backends("jax")
def test_jax():
    import jax
    import jax.export
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    from keras_norm.backends.jax import compat

    seen, primitive = [], Primitive("watcher")
    inner = jax.vmap(lambda x: seen.append(compat.named_axes()) or x)
    jax.vmap(inner, axis_name="a")(np.ones((2, 3)))
    assert seen == [{"a": 2}]
    assert compat.named_axes() == {}

    def lower(context, x):
        facts = compat.lowering_platforms, compat.lowers_for_one_device, compat.lowers_for_export
        seen.append([fact(context) for fact in facts])
        return [x]

    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lower)
    jax.jit(primitive.bind)(1.0)
    assert seen[-1][1:] == [True, False]
    assert (seen[-1][0] == ("cpu",)) == on_cpu()
    jax.export.export(jax.jit(primitive.bind), platforms=["tpu"])(1.0)
    assert seen[-1][::2] == [("tpu",), True]
    assert not compat.is_converting_to_onnx()


@pytest.mark.backends("tensorflow")
def test_tensorflow():
    import tensorflow as tf

    from keras_norm.backends.tensorflow import compat

    x, seen = tf.constant([2.0]), []
    types = "T", tf.float32.as_datatype_enum
    assert compat.execute_eagerly("Neg", 1, [x], types)[0] == -2
    assert tf.function(lambda x: compat.apply_op("Neg", x=x))(x) == -2
    with tf.autodiff.ForwardAccumulator(x, x):
        assert compat.in_forward_mode([x])
    assert not compat.in_forward_mode([x])
    with tf.GradientTape() as tape:
        tape.watch(x)
        assert compat.could_possibly_record()
        with compat.stop_recording():
            unwatched = x * x
    assert tape.gradient(unwatched, x) is None
    assert not compat.could_possibly_record()

    class Watcher(keras.Layer):
        def call(self, x):
            seen.append((compat.traces_a_keras_step(), compat.under_xla(), compat.is_recomputing()))
            return x * 2

    model = keras.Sequential([keras.Input((1,)), Watcher()])
    for jit_compile in (False, True):
        model.compile("sgd", "mse", jit_compile=jit_compile)
        for step in (model.test_on_batch, lambda x, _: model.predict_on_batch(x)):
            step(x[None], x[None])
            assert seen[-1] == (True, jit_compile, False)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.recompute_grad(model.layers[0].call)(x)
    tape.gradient(y, x)
    assert seen[-2:] == [(False, False, False), (False, False, True)]

    @tf.function(autograph=False)
    def gradient(x):
        assert compat.outermost_graph() is tf.compat.v1.get_default_graph()
        y = compat.custom_gradient(lambda x: ([x * x], lambda dy: dy * 7), x)
        gc.collect()
        return tf.gradients(y, x)[0]

    assert gradient(x) == 7


@pytest.mark.backends("torch")
def test_pytorch():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from keras_norm.backends.torch import compat

    x, seen = torch.ones(2, requires_grad=True), []

    def watch(x):
        seen.append((compat.is_differentiated(), compat.is_recomputing()))
        return x.sin().sum()

    torch.func.grad(watch)(x)
    with torch.autograd.forward_ad.dual_level():
        watch(x)
    torch.utils.checkpoint.checkpoint(watch, x, use_reentrant=False).backward()
    assert seen == [(True, False), (True, False), (False, False), (False, True)]
    with FlopCounterMode(display=False):
        assert compat.has_dispatch_mode() and compat.is_watched()
    if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has no TorchScript.
        torch.jit.trace(lambda x: seen.append(compat.is_watched()) or x, x, check_trace=False)
        assert seen[-1]
    assert not compat.is_watched()
    assert not compat.has_dispatch_mode()

    others = [torch._neg_view(x), torch._efficientzerotensor(2), torch._to_functional_tensor(x)]
    assert [compat.holds_its_values(t) for t in (x, *others)] == [True, False, False, False]
    assert compat.kind_of(x) == compat.kind_of(x * 2)
    assert compat.kind_of(x) not in map(compat.kind_of, (*others, x.to("meta")))
    assert compat.constants({"x": x})["x"].tolist() == [1, 1]
    assert not compat.is_distributed(x)
    assert compat.data_parallel_group() is None
    targets = [torch.zeros(2), torch.zeros(())]
    compat.copy_each(targets, [torch.ones(2), torch.ones(())])
    assert sum(targets).tolist() == [2, 2]


def test_the_readers_of_a_layer():
    first, second = keras.layers.Dense(2), keras.layers.ReLU()
    hidden = first(keras.Input((3,)))
    assert keras_compat.readers_of(first) == []
    second(hidden)
    assert keras_compat.readers_of(first) == [second]
