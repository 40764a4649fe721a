"""A kernel's call as the text of a StableHLO module, the one form in which TensorFlow takes it."""

from collections.abc import Iterable, Sequence
from typing import Any

from keras_norm.backends import select
from keras_norm.maths.operations import Step, TensorSpec

_ELEMENTS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "bool": "i1", "int32": "i32"}
_LENGTH = "tensor<1xi32>"
_FIRST_IN_PLACE = """#stablehlo.output_operand_alias<
    output_tuple_indices = [0], operand_index = 0, operand_tuple_indices = []>"""


def _type(shape: Sequence[Any], dtype: str) -> str:
    lengths = "".join(f"{n if isinstance(n, int) else '?'}x" for n in shape)
    return f"tensor<{lengths}{_ELEMENTS[dtype]}>"


def _row_major(tensors: Sequence[tuple[Sequence[Any], str]]) -> str:
    orders = [list(range(len(shape)))[::-1] for shape, _ in tensors]
    return ", ".join(f"dense<{order or ''}> : tensor<{len(order)}xindex>" for order in orders)


def custom_call(
    target: str, settings: Iterable[float], step: Step, args: Sequence[TensorSpec]
) -> str:
    """`args` are shapes and dtypes. XLA fills in the lengths that are None when it compiles."""
    lines: list[str] = []

    def define(expression: str) -> str:
        lines.append(f"%v{len(lines)} = stablehlo.{expression}")
        return f"%v{len(lines) - 1}"

    def length(i: int, axis: int) -> str:
        own = define(f"get_dimension_size %a{i}, dim = {axis} : ({types[i]}) -> tensor<i32>")
        return define(f"reshape {own} : (tensor<i32>) -> {_LENGTH}")

    def shape_of(lengths: Sequence[int | str]) -> str:
        parts = [
            n if isinstance(n, str) else define(f"constant dense<{n}> : {_LENGTH}") for n in lengths
        ]
        signature = f"({', '.join([_LENGTH] * len(parts))}) -> tensor<{len(parts)}xi32>"
        if not parts:
            return define("constant dense<> : tensor<0xi32>")
        return define(f"concatenate {', '.join(parts)}, dim = 0 : {signature}")

    types, names = [_type(*arg) for arg in args], [f"%a{i}" for i in range(len(args))]
    sized = [
        TensorSpec(
            shape=[length(i, a) if n is None else n for a, n in enumerate(shape)], dtype=dtype
        )
        for i, (shape, dtype) in enumerate(args)
    ]
    outputs = step.result_specs(dict(zip(step.arguments, sized, strict=True)), "float32")
    shapes = [shape_of(shape) for shape, _ in outputs]
    operands = [*args, *(((len(shape),), "int32") for shape, _ in outputs)]
    results = ", ".join(_type(*output) for output in outputs)
    # A later layer may have told dy a length that x lacks, and an alias needs equal types.
    in_place = select.overwrites_dy(step) and types[0] == _type(*outputs[0])
    return f"""
    module attributes {{jax.uses_shape_polymorphism = true}} {{
      func.func public @main({", ".join(map("{}: {}".format, names, types))}) -> ({results}) {{
        {" ".join(lines)}
        %y:{len(outputs)} = stablehlo.custom_call @{target}({", ".join(names + shapes)}) {{
          api_version = 4 : i32,
          backend_config = {{settings = array<f64: {", ".join(f"{v:.17e}" for v in settings)}>}},
          indices_of_shape_operands =
            dense<{list(range(len(args), len(operands)))}> : tensor<{len(outputs)}xi64>,
          operand_layouts = [{_row_major(operands)}],
          output_operand_aliases = [{_FIRST_IN_PLACE if in_place else ""}],
          result_layouts = [{_row_major(outputs)}]
        }} : ({", ".join(_type(*operand) for operand in operands)}) -> ({results})
        return {", ".join(f"%y#{i}" for i in range(len(outputs)))} : {results}
      }}
    }}"""
