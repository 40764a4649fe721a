"""Turns Numba functions and emitted loops into machine code, once for each machine.

Loaded code is registered with LLVM under a name that includes a hash of these sources, and is
never freed. So a package that is imported afresh finds the same code at the same addresses.
"""

import functools
import hashlib
import logging
import platform
from collections.abc import Callable, Iterable
from pathlib import Path

import llvmlite.binding as llvm
import numba
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock

from keras_norm.kernels.cpu.runtime import cache, emitting, lowering

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
FINGERPRINT = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

_CPU = llvm.get_host_cpu_name() if numba.config.CPU_NAME is None else numba.config.CPU_NAME
_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = get_host_cpu_features()
_TARGET = llvm.get_process_triple(), _CPU, _FEATURES, numba.__version__, llvm.llvm_version_info
_CACHE_KEY = hashlib.sha256(repr((FINGERPRINT, _TARGET)).encode()).hexdigest()[:16]


def x86_has(feature: str) -> bool:
    return f"+{feature}" in _FEATURES.split(",")


def converts_float16() -> bool:
    """Whether the target has instructions for it. LLVM's substitute is not linked into Numba."""
    return platform.machine().lower() in ("aarch64", "arm64") or x86_has("f16c")


def _machine() -> llvm.TargetMachine:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(_CPU, _FEATURES, 2, relocation, jit=True)


def _machine_code(module: llvm.ModuleRef) -> bytes:
    machine, options = _machine(), llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@functools.cache
def _announce() -> None:
    folder = cache.writable_folder()
    where = f"The cache is in {folder}." if folder else "No cache folder is writable."
    logging.getLogger("keras_norm").warning(
        "keras_norm is compiling its CPU kernels, which takes a few seconds. %s", where
    )


def symbol(name: str) -> str:
    return f"keras_norm_{FINGERPRINT}_{name}"


def _load(name: str, exports: Iterable[str], build: Callable[[], llvm.ModuleRef]) -> dict[str, int]:
    """The addresses of the functions `exports` in the module that `build` would make."""
    symbols = {export: symbol(f"{name}_{export}") for export in exports}
    with global_compiler_lock:
        if not all(map(llvm.address_of_symbol, symbols.values())):
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            file = f"{name}.{_CACHE_KEY}.o"
            if (code := cache.read(file)) is None:
                _announce()
                module = build()
                for export, public in symbols.items():
                    module.get_function(export).name = public
                code = _machine_code(module)
                # A process that has compiled nothing may lack Numba's own helper functions.
                if not any(f.name.startswith(("numba_", "NRT_")) for f in module.functions):
                    cache.write(file, code)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            for public in symbols.values():
                llvm.add_symbol(public, engine.get_function_address(public))
            engine.detach()
    return {export: llvm.address_of_symbol(public) for export, public in symbols.items()}


def entry(function: Callable[..., int]) -> int:
    """The address of `function`, compiled by Numba as a C function of int64 arguments."""
    name = function.__name__.strip("_")
    return _load(name, ["entry"], lambda: lowering.lowered(function, "entry"))["entry"]


def emitted(name: str, functions: emitting.Functions) -> dict[str, int]:
    """The addresses of `functions`, which `name` must tell apart from all other variants."""
    return _load(name, functions, lambda: llvm.parse_assembly(emitting.module_text(functions)))
