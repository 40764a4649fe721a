"""Arithmetic that emits LLVM instructions, on scalars and on vectors of `WIDTH` lanes.

LLVM's automatic vectorizer leaves scalar remainders and overlap checks around each short row. With
explicit vectors every row length runs at full width, and LLVM maps them to the CPU at hand. No
fast-math flag is set, so NaN and infinity behave as IEEE 754 says.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

WIDTH = 16
INDEX, FLOAT, DOUBLE = ir.IntType(64), ir.FloatType(), ir.DoubleType()
_INT32 = ir.IntType(32)
_BY_PRECISION = ["i1", "i8", "i16", "i32", "i64", "half", "float", "double"]
# The polynomial with the least relative error from 2 ** x between -0.5 and 0.5.
_EXP2 = [1.0, 0.69314698, 0.24022242, 0.055507337, 0.009671513, 0.0013264727]

type Operand = Value | float

builders: list[ir.IRBuilder] = []
"""The last one receives the instructions. The compiler's lock keeps other threads away."""


def emit(intrinsic: str, result: ir.Type, *operands: ir.Value) -> Value:
    """Call an intrinsic of LLVM. Braces in its name stand for the type that it works on."""
    if "{}" in intrinsic:
        kind = operands[0].type if isinstance(result, ir.VoidType) else result
        vector = isinstance(kind, ir.VectorType)
        suffix = f"v{kind.count}{kind.element.intrinsic_name}" if vector else kind.intrinsic_name
        intrinsic = intrinsic.format(suffix)
    name, module = f"llvm.{intrinsic}", builders[-1].module
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(builders[-1].call(function, operands))


def _alike(*operands: Operand) -> list[ir.Value]:
    """The operands in one type: that of the most precise vector, or else scalar, among them."""
    values = [v for v in operands if isinstance(v, Value)] or [Value.of(operands[0])]
    model = max(values, key=lambda v: (v.is_vector, _BY_PRECISION.index(str(v.element))))
    scalars = [
        v.to(model.element) if isinstance(v, Value) else Value(model.element(v)) for v in operands
    ]
    return [(v.filled() if model.is_vector else v).code for v in scalars]


def _operator(
    on_floats: str, on_integers: str, *leading: str, swapped: bool = False
) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = _alike(other, self) if swapped else _alike(self, other)
        method = on_integers if Value(a).is_integer else on_floats
        return Value(getattr(builders[-1], method)(*leading, a, b))

    return apply


class Value:
    """A number, a flag or a vector of either. A scalar operand fills every lane."""

    def __init__(self, code: ir.Value) -> None:
        self.code, self.is_vector = code, isinstance(code.type, ir.VectorType)
        self.element = code.type.element if self.is_vector else code.type
        self.is_integer = isinstance(self.element, ir.IntType)

    @staticmethod
    def of(number: Operand) -> Value:
        """A Python integer as int64, and a float as float32."""
        if isinstance(number, Value):
            return number
        return Value(INDEX(number) if isinstance(number, int) else FLOAT(number))

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    # These two are for integers that are not negative.
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __and__, __or__ = _operator("", "and_"), _operator("", "or_")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__, __gt__, __ge__, equals = (
        _operator("fcmp_ordered", "icmp_signed", sign) for sign in ("<", "<=", ">", ">=", "==")
    )

    def __invert__(self) -> Value:
        return Value(builders[-1].not_(self.code))

    def __abs__(self) -> Value:
        return emit("fabs.{}", self.code.type, self.code)

    def __bool__(self) -> bool:
        raise TypeError("This value is not known until the code runs. Use `when` or `choose`.")

    def _type(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, WIDTH) if self.is_vector else element

    def to(self, element: ir.Type) -> Value:
        """The same number in another type. A narrow integer counts as unsigned."""
        if element == self.element:
            return self
        own, new = (_BY_PRECISION.index(str(kind)) for kind in (self.element, element))
        if self.is_integer != isinstance(element, ir.IntType):
            method = "sitofp" if self.is_integer else "fptosi"
        else:
            method = (("fptrunc", "fpext"), ("trunc", "zext"))[self.is_integer][new > own]
        return Value(getattr(builders[-1], method)(self.code, self._type(element)))

    def as_bits(self, element: ir.Type) -> Value:
        """The same bits in another type."""
        return Value(builders[-1].bitcast(self.code, self._type(element)))

    def filled(self) -> Value:
        """A vector with this scalar in every lane. A vector stays as it is."""
        if self.is_vector:
            return self
        empty = ir.VectorType(self.element, WIDTH)(ir.Undefined)
        return Value(builders[-1].insert_element(empty, self.code, _INT32(0))).shuffled([0] * WIDTH)

    def shuffled(self, lanes: list[int], second: Value | None = None) -> Value:
        """The given lanes of this vector and a `second` one that continues it."""
        other = self.code if second is None else second.code
        order = ir.VectorType(_INT32, len(lanes))(lanes)
        return Value(builders[-1].shuffle_vector(self.code, other, order))

    def choose(self, if_true: Operand, if_false: Operand) -> Value:
        """For each of these flags, one of two values."""
        a, b = (Value(v).filled().code if self.is_vector else v for v in _alike(if_true, if_false))
        return Value(builders[-1].select(self.code, a, b))

    def at_least(self, low: Operand) -> Value:
        """The maximum, which is NaN where this value is."""
        return (self < low).choose(low, self)

    def at_most(self, high: Operand) -> Value:
        return (self > high).choose(high, self)

    def clip(self, low: Operand, high: Operand) -> Value:
        return self.at_least(low).at_most(high)

    def multiply_add(self, factor: Operand, term: Operand) -> Value:
        operands = _alike(self, factor, term)
        return emit("fmuladd.{}", operands[0].type, *operands)

    def polynomial(self, coefficients: list[float]) -> Value:
        """The coefficients start with the constant term."""
        result: Operand = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            result = self.multiply_add(result, coefficient)
        return Value.of(result)

    def sqrt(self) -> Value:
        return emit("sqrt.{}", self.code.type, self.code)

    def exp2(self, plus: float = 0) -> Value:
        """`2 ** self + plus` within 3e-7, for float32 from -127, which gives 0, to 128."""
        # Adding 2**23 rounds to a whole number in the low bits, and is defined for NaN.
        biased = self + (2.0**23 + 127)
        fraction = (self - (biased - (2.0**23 + 127))).polynomial(_EXP2)
        return fraction.multiply_add((biased.as_bits(_INT32) << 23).as_bits(FLOAT), plus)

    def total(self) -> Value:
        """The sum of the lanes."""
        vector, half = self, WIDTH // 2
        while half:
            vector = vector.shuffled([*range(half)]) + vector.shuffled([*range(half, 2 * half)])
            half //= 2
        return Value(builders[-1].extract_element(vector.code, _INT32(0)))

    def any(self) -> Value:
        """Whether any of these flags is true."""
        return ~Value(builders[-1].bitcast(self.code, ir.IntType(WIDTH))).equals(0)


def zeros(element: ir.Type = FLOAT) -> Value:
    return Value(ir.VectorType(element, WIDTH)(None))


def first_lanes(count: Value) -> Value:
    """Flags that are true in the first `count` lanes."""
    return Value(ir.VectorType(_INT32, WIDTH)([*range(WIDTH)])) < count.at_most(WIDTH)
