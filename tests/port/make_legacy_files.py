"""Writes `legacy/`: tf.keras 2 models, and what tf.keras computes with them.

Run `python tests/port/make_legacy_files.py`, with `tf-keras` installed. Files that exist stay as
they are.
"""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "legacy"


def models(keras):
    layers = keras.layers

    def norm(**options):
        return layers.BatchNormalization(momentum=0.6, **options)

    def chain(shape, *steps, name=None):
        x = inputs = keras.Input(shape)
        for step in steps:
            x = step(x)
        return keras.Model(inputs, x, name=name)

    yield (
        "axes",
        keras.Sequential(
            [
                norm(axis=[1, 3], input_shape=(3, 1, 4)),
                norm(axis=[2, 3], scale=False),
                norm(axis=[3, 1], center=False),
                layers.LayerNormalization(axis=[1, 3]),
                layers.Softmax(axis=[1, 3]),
            ]
        ),
    )
    yield (
        "fused",
        chain(
            (2, 2, 3),
            norm(),
            norm(renorm=True, renorm_clipping={"rmax": 1.5}),
            norm(axis=2),
            keras.layers.experimental.SyncBatchNormalization(momentum=0.6),
            layers.Reshape((2, 1, 2, 3)),
            norm(),
            norm(axis=3),
            layers.TimeDistributed(norm()),
            layers.Reshape((2, 2, 3)),
            layers.TimeDistributed(norm()),
            layers.TimeDistributed(layers.Dense(3)),
            layers.Reshape((4, 3)),
            norm(axis=1),
        ),
    )
    yield (
        "ghost",
        chain((2, 2, 3), norm(virtual_batch_size=2), norm(axis=[1, 3], virtual_batch_size=4)),
    )

    yield (
        "others",
        chain(
            (2, 2, 3),
            layers.DepthwiseConv2D(1),
            layers.SeparableConv2D(2, 1),
            layers.Conv2DTranspose(2, 1),
            norm(axis=[1, 3]),
            layers.Reshape((4, 2)),
            layers.Bidirectional(layers.SimpleRNN(2, activation="linear")),
        ),
    )

    shared, frozen = norm(axis=[1, 2]), chain((2, 3), norm(), norm(axis=[1, 2]), name="frozen")
    frozen.trainable = False
    scaler = layers.Normalization()
    scaler.adapt(np.arange(12.0).reshape(2, 2, 3))
    stack = keras.Sequential([layers.Dense(3), norm(trainable=False), norm(axis=[1, 2])])
    outer = chain((2, 3), scaler, norm(), frozen, stack, name="outer")
    inputs = keras.Input((2, 3))
    x = outer(shared(inputs))
    yield "nested", keras.Model(inputs, [outer(layers.Add()([shared(x), inputs])), x])

    def frames(*steps):
        return layers.TimeDistributed(keras.Sequential([keras.Input((2, 2, 3)), *steps]))

    yield (
        "video",
        chain(
            (3, 2, 2, 3),
            frames(layers.Conv2D(3, 1), norm(), layers.ReLU(), norm(axis=[1, 3])),
            layers.TimeDistributed(norm(virtual_batch_size=4)),
        ),
    )

    yield (
        "masked",
        chain(
            (2, 2, 2),
            layers.ReLU(threshold=2.0),
            layers.Masking(),
            norm(),
            norm(axis=[3]),
            layers.Dense(2),
        ),
    )

    base, inputs = chain((3,), layers.Dense(3), norm(), name="base"), keras.Input((3,))
    x = norm()(layers.Dense(3)(base(inputs, training=False)))
    x = norm()(layers.Dense(3)(norm()(x, training=True)))
    yield "modes", keras.Model(inputs, chain((3,), norm(), name="head")(x, training=False))

    base = chain((3,), layers.Dense(3), norm(), name="base")
    yield "stacked", keras.Sequential([base, layers.Dense(2), norm()])

    yield (
        "sequences",
        chain(
            (4, 2),
            layers.ReLU(threshold=2.0),
            layers.Masking(),
            layers.Bidirectional(layers.SimpleRNN(2, "linear", return_sequences=True)),
            norm(),
            layers.TimeDistributed(layers.Dense(2)),
            norm(),
            layers.SimpleRNN(2, "linear", return_sequences=True),
            layers.GlobalAveragePooling1D(),
        ),
    )

    recurrent = layers.LSTM(2, recurrent_activation="hard_sigmoid")
    yield "gates", chain((2, 2), recurrent, norm(), layers.Activation("hard_sigmoid"))

    inputs, block = keras.Input((3, 2)), chain((3, 2), norm(), name="block")
    x, context = layers.ThresholdedReLU(0.5)(norm()(inputs)), block(inputs)
    x = layers.SpatialDropout1D(0.0)(layers.Attention()([x, context]))
    x = layers.MultiHeadAttention(2, 3)(x, context, key=inputs, use_causal_mask=True)
    yield "attention", keras.Model(inputs, x)

    inputs = keras.Input((3, 2))
    x, *state = layers.LSTM(2, return_sequences=True, return_state=True)(norm()(inputs))
    x = layers.LSTM(2, return_sequences=True)(x, initial_state=state)
    x = layers.GRU(2, return_sequences=True)(x, initial_state=state[1])
    yield "states", keras.Model(inputs, layers.Bidirectional(layers.GRU(2))(x, initial_state=state))


def main():
    import tf_keras as keras

    keras.utils.set_random_seed(0)
    rng, known = np.random.default_rng(0), FOLDER / "results.npz"
    results = dict(np.load(known)) if known.exists() else {}
    FOLDER.mkdir(exist_ok=True)
    for name, model in models(keras):
        if (FOLDER / f"{name}.h5").exists():
            continue
        for weight in model.weights:
            if weight.dtype.is_floating:
                weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        for layer in model.submodules:
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()
        model.save(FOLDER / f"{name}.h5")
        if name == "modes":
            (FOLDER / "modes.json").write_text(model.to_json())
            model.save_weights(FOLDER / "modes_weights.h5")
        if name == "stacked":
            (FOLDER / "stacked.json").write_text(model.to_json())
        x = results[f"{name}/x"] = rng.normal(1, 2, (8, *model.input_shape[1:])).astype("float32")
        for stage, training in [("before", False), ("training", True), ("after", False)]:
            results[f"{name}/{stage}"] = np.asarray(model(x, training=training))
    np.savez_compressed(FOLDER / "results.npz", **results)


if __name__ == "__main__":
    main()
