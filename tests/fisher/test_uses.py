"""Natural gradients, consolidation, Laplace samples and saliency."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_norm import ScaleShift, backends, fisher
from tests.fisher import truth
from tests.fisher.models import LOGITS, X, Y, dense, estimate, fitted, once, sequential
from tests.support import array, assert_close


def _flat(values):
    return np.concatenate([array(value).ravel() for value in values])


def _linear(**options):
    """The loss is quadratic in this model's scale and shift, and the full block is its Hessian."""
    model = sequential((4,), ScaleShift(name="norm", **options), layers.Dense(5))
    return model, estimate(model, X, loss="mse", mode="exact", approx="full")


def test_one_natural_gradient_step_solves_least_squares():
    model, result = _linear()
    best, y = _flat(result.variables), model(X)
    start = [
        ops.convert_to_tensor(array(v) + (i < 2), "float32") for i, v in enumerate(model.weights)
    ]

    def loss(values):
        return (model.stateless_call(values, [], X)[0] - y) ** 2 / (2 * len(X))

    (gradients,) = backends.current().gradients(lambda values: ops.sum(loss(values)), start)
    steps = result.precondition(gradients, damping=0)
    assert_close(_flat(start[:2]) - _flat(steps[:2]), best, 1e-3)
    assert ops.is_tensor(steps[0]) and steps[2] is gradients[2] and steps[3] is gradients[3]


@once
def test_preconditioning_a_part_of_a_block():
    result = fitted()
    norm, gradient = result.layers["norm"], np.arange(4.0)
    expected = np.linalg.solve(dense(result)[4:, 4:] + 0.1 * np.eye(4), gradient)
    assert_close(result.precondition([gradient], [norm.beta], damping=0.1)[0], expected)
    steps = result.precondition([gradient, None], [norm.beta, norm.gamma], damping=0.1)
    assert_close(steps[0], expected)
    assert steps[1] is None
    with pytest.raises(ValueError, match="`gradients` must be a list of 8"):
        result.precondition([gradient])
    with pytest.raises(ValueError, match=r"`gradients\[0\].shape`"):
        result.precondition([gradient[:2]], [norm.beta])
    with pytest.raises(ValueError, match="`variables`"):
        result.precondition([gradient], [fitted().layers["norm"].beta])


@pytest.mark.backends("jax", "tensorflow")
def test_preconditioning_refuses_to_be_frozen_into_a_compiled_function():
    result = _linear()[1]
    step = backends.current().compile(lambda g: result.precondition([g], result.variables[:1]))
    with pytest.raises(ValueError, match="outside compiled functions"):
        step(ops.ones(4))


@pytest.mark.parametrize("approx", ["full", pytest.param("diagonal", marks=once)])
def test_consolidation_under_fit_and_after_reloading(approx, tmp_path):
    norms = layers.RMSNormalization(name="rms"), ScaleShift(name="norm")
    model = sequential((4,), *norms, layers.Dense(3, trainable=False))
    result = estimate(model, X, loss="mse", mode="exact", approx=approx)
    protected, anchor = result.consolidate(3.0, damping=0.5), _flat(result.variables)
    precision = 1.5 * np.eye(12)
    precision[:4, :4] += 3 * dense(result, "rms")
    precision[4:, 4:] += 3 * dense(result, "norm")
    for variable in result.variables:
        variable.assign(array(variable) + np.linspace(-1, 1, 4))
    start, y = _flat(result.variables), array(model(X))  # Only the penalty has a gradient.
    penalty = (start - anchor) @ precision @ (start - anchor) / 2
    protected.compile(keras.optimizers.SGD(0.01), "mse")
    protected.save(tmp_path / "protected.keras")
    for each in (protected, keras.saving.load_model(tmp_path / "protected.keras")):
        assert each.fit(X, y, verbose=0).history["loss"] == [pytest.approx(penalty, rel=1e-5)]
        assert_close(
            _flat(each.trainable_weights) - start, -0.01 * precision @ (start - anchor), 1e-4
        )
    assert not model.losses


@once
def test_consolidating_two_tasks_adds_their_penalties():
    model, first = _linear()
    once_protected = first.consolidate()
    model.layers[0].beta.assign_add(np.ones(4))
    twice = estimate(once_protected, 2 * X, loss="mse", mode="exact").consolidate()
    model.layers[0].gamma.assign_add(np.ones(4))
    twice.compile(loss="mse")
    expected = dense(first).sum() / 2 + 4 * dense(first)[:4, :4].trace() / 2
    assert twice.evaluate(X, model(X), verbose=0) == pytest.approx(expected, rel=1e-5)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm, self.head = layers.BatchNormalization(), layers.Dense(3)

    def build(self, shape):
        self.norm.build(shape)
        self.head.build(shape)

    def call(self, x):
        return self.head(self.norm(x))


@once
def test_consolidating_a_subclassed_model_in_mixed_precision(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model = Subclassed()
    model(X)
    protected = estimate(model, X, loss=LOGITS).consolidate()
    protected.compile("adam", LOGITS)
    assert isinstance(protected.optimizer, keras.optimizers.LossScaleOptimizer)
    protected.fit(X, Y, epochs=5, verbose=0)
    assert array(model.norm.moving_mean).any()
    protected.save(tmp_path / "protected.keras")
    loaded = keras.saving.load_model(tmp_path / "protected.keras")
    assert array(loaded.penalty()) == array(protected.penalty()) > 0


@once
def test_consolidation_keeps_output_names_and_masks():
    inputs = keras.Input((None,), dtype="int32")
    hidden = ScaleShift()(layers.Embedding(3, 2, mask_zero=True)(inputs))
    model = keras.Model(inputs, [layers.Dense(1, name=name)(hidden) for name in "ba"])
    x, y = np.array([[1, 2, 0]]), {"a": np.ones((1, 3, 1)), "b": np.arange(3.0).reshape(1, 3, 1)}
    protected, results = estimate(model, x, loss="mse").consolidate(), []
    for each in (model, protected):
        each.compile(loss={"a": "mse", "b": "mae"})
        results.append(each.evaluate(x, y, verbose=0, return_dict=True))
    assert results[1] == pytest.approx(results[0])


@once
@pytest.mark.parametrize("approx", ["diagonal", "full"])
def test_laplace_samples_have_the_posterior_covariance(approx):
    result = fitted(approx, layers="affine")
    covariance = np.linalg.inv(100 * dense(result, "affine") + 2 * np.eye(6))
    samples = np.stack([_flat(result.sample(2.0, examples=100, seed=s)) for s in range(2000)])
    whitened = (samples - _flat(result.variables)) @ np.linalg.inv(np.linalg.cholesky(covariance)).T
    assert_close(whitened.T @ whitened / len(samples), np.eye(6), 0.12)
    assert_close(_flat(result.sample(seed=1)), _flat(result.sample(examples=12, seed=1)), 0)


def test_assigned_values_are_taken_back_after_a_failure():
    result = _linear()[1]
    before, sample = _flat(result.variables), result.sample(seed=0)
    with pytest.raises(KeyError), result.assigned(sample):
        assert_close(_flat(result.variables), _flat(sample))
        raise KeyError
    np.testing.assert_array_equal(_flat(result.variables), before)


@once
@pytest.mark.parametrize(
    ("options", "zeroed"),
    [({}, 2), ({"shift_first": True}, 1), ({"shift_axis": ()}, 1), ({"scale": False}, 1)],
)
def test_saliency_is_the_loss_that_removing_a_channel_adds(options, zeroed):
    model, result = _linear(**options)
    values, expected = {id(v): array(v) for v in model.weights}, []
    for channel in range(4):
        pruned = {id(v): array(v) * (np.arange(4) != channel) for v in result.variables[:zeroed]}
        change = truth.apply(model, X, {**values, **pruned}) - truth.apply(model, X, values)
        expected.append((change**2).sum(1).mean() / 2)
    assert_close(result.saliency()["norm"], expected, 1e-4)


@once
def test_diagonal_saliency_and_its_plot():
    result = fitted("diagonal")
    saliency = result.saliency(damping=0.1)
    terms = _flat(result.variables[:2]) ** 2 * (dense(result).diagonal() + 0.1) / 2
    assert_close(saliency["norm"], terms[:4] + terms[4:])
    assert isinstance(saliency, fisher.Saliency)
    rows = saliency.plot().axes
    assert [row.get_title() for row in rows] == ["norm", "affine"]
    assert_close(np.array([bar.get_height() for bar in rows[0].patches]), saliency["norm"])


@once
def test_a_name_with_dollars_is_plotted_as_text(tmp_path):
    figure = fisher.Saliency({"a$x_$": np.ones(2)}).plot()
    figure.savefig(tmp_path / "plot.png")
    assert figure.axes[0].get_title() == "a$x_$"


@once
def test_consolidation_never_skips_a_models_own_training():
    class Own(keras.Sequential):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    protected = estimate(Own([keras.Input((4,)), ScaleShift()]), X, loss="mse").consolidate()
    protected.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"skip the `compute_loss`.*penalty"):
        protected.fit(X, X, verbose=0)
