"""The arithmetic of cross-map normalization on one vector, given the sums over its windows.

A `place` is the vector's position in the tensors, its position in the scratch arrays, and how many
of its lanes belong to the tensors. The backward direction leaves in the scratch arrays the
`direct` part of dx, and the `ratios` whose sums over mirrored windows give the rest.
"""

from typing import Any, NamedTuple

from keras_norm.kernels.compiler import inline
from keras_norm.kernels.power import Vector, inverse_powers, rough_fourth_root
from keras_norm.kernels.simd import WIDTH, load, multiply_add, store


class Rule(NamedTuple):
    before: int
    after: int
    alpha: float
    beta: float
    k: float


@inline
def square(x: Any, squares: Any, place: Any) -> None:
    values = load(x, place[0], place[2])
    store(squares, place[1], WIDTH, values * values)


@inline
def begin(sums: Vector, rule: Rule) -> tuple[Vector, Vector]:
    """The first half of `divide`.

    Loops take it one vector ahead, as the processor cannot overlap such long chains by itself.
    """
    denominator = multiply_add(sums, rule.alpha, rule.k)
    return denominator, rough_fourth_root(denominator)


@inline
def divide(x: Any, dy: Any, out: Any, scratch: Any, place: Any, rule: Rule, begun: Any) -> None:
    (at, here, count), (_, ratios, direct) = place, scratch
    factor, reciprocal = inverse_powers(begun[0], begun[1], rule.beta)
    if dy is None:
        store(out, at, count, load(x, at, count) * factor)
    else:
        scaled = load(dy, at, count) * factor
        store(direct, here, WIDTH, scaled)
        store(ratios, here, WIDTH, scaled * (load(x, at, count) * reciprocal))


@inline
def mirror(x: Any, out: Any, direct: Any, place: Any, rule: Rule, sums: Vector) -> None:
    at, here, count = place
    weight = -2 * rule.alpha * rule.beta
    store(
        out, at, count, multiply_add(load(x, at, count) * sums, weight, load(direct, here, WIDTH))
    )
