"""Has Numba translate scalar Python functions to LLVM code, all in one module.

With `numba.njit`, each function would be optimized and turned into machine code again for every
level of callers above it, which takes longer than all the rest.
"""

import inspect
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler import CompileResult, Flags, compile_extra
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_WORD = ir.IntType(64)


class _Module:
    """The functions that one entry needs."""

    def __init__(self) -> None:
        self.context = cpu_target.target_context
        self.library = self.context.codegen().create_library("keras_norm")
        self._compiled: dict[Any, CompileResult] = {}

    def add(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> CompileResult:
        if (function, arguments) not in self._compiled:
            flags, typing = Flags(), cpu_target.typing_context
            flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
            flags.error_model = "numpy"
            self._compiled[function, arguments] = compile_extra(
                typing, self.context, function, arguments, None, flags, {}, self.library
            )
        return self._compiled[function, arguments]

    def add_for_c(self, function: Callable[..., Any], module: ir.Module, name: str) -> ir.Function:
        """Define in `module` a C function of int64 arguments that calls `function`."""
        count = len(inspect.signature(function).parameters)
        compiled = self.add(function, (types.int64,) * count)
        wrapper = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * count), name)
        builder, signature = ir.IRBuilder(wrapper.append_basic_block()), compiled.signature
        _, result = self.context.call_internal_no_propagate(
            builder, compiled.fndesc, signature, wrapper.args
        )
        if signature.return_type == types.none:
            builder.ret(_WORD(0))
        else:
            builder.ret(self.context.cast(builder, result, signature.return_type, types.int64))
        return wrapper


_modules: list[_Module] = []  # The last is being built. The compiler's lock guards them.


def subroutine(function: Callable[..., Any]) -> Any:
    """Makes a function callable from compiled code. It must neither raise nor use arrays."""

    @intrinsic
    def call(_: Any, *arguments: Any) -> Any:
        kinds = tuple(map(types.unliteral, arguments))
        signature = _modules[-1].add(function, kinds).signature

        def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            compiled, values = (
                _modules[-1].add(function, kinds),
                cgutils.unpack_tuple(builder, *packed),
            )
            return context.call_internal_no_propagate(builder, compiled.fndesc, signature, values)[
                1
            ]

        return signature.return_type(types.StarArgTuple.from_types(kinds)), generate

    return call


def callback(function: Callable[..., None]) -> Any:
    """Turns a function of int64 arguments into a compiled one that gives its address, for C."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        name = builder.module.get_unique_name(function.__name__)
        wrapper = _modules[-1].add_for_c(function, builder.module, name)
        wrapper.linkage = "internal"
        return builder.ptrtoint(wrapper, _WORD)

    return intrinsic(lambda _: (types.int64(), generate))


def lowered(function: Callable[..., int], name: str) -> llvm.ModuleRef:
    """A module whose only public symbol is `function`, as a C function called `name`."""
    _modules.append(own := _Module())
    try:
        own.add_for_c(function, wrapper := own.context.create_module(name), name)
    finally:
        _modules.pop()
    own.library.add_ir_module(wrapper)
    module = llvm.parse_assembly(own.library.get_llvm_str())
    if any(f.is_declaration and f.name.startswith("_ZN") for f in module.functions):
        own.library.finalize()  # Slow, but it links what this Numba implements in Python.
        module = llvm.parse_assembly(own.library.get_llvm_str())
    for defined in (*module.functions, *module.global_variables):
        if not defined.is_declaration and defined.name != name:
            defined.linkage = "internal"
    return module
