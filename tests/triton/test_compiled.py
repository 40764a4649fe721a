"""Every variant, compiled for real cards by Triton's own launch path, with no card to run on."""

import functools
import itertools
import re
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from keras_norm.kernels.triton import dispatch, launching
from keras_norm.kernels.triton.tiles import STAGES
from keras_norm.maths.activations import FORMULAS, Activation
from keras_norm.maths.operations import STATE, BatchNorm, CrossMapNorm, Normalize, Step
from tests.triton.guards import INTERPRETED
from tests.triton.steps import run

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


class Card:
    """A driver that records what it should launch."""

    def __init__(self, capability):
        self.capability, self.launched, self.compiled = capability, [], []
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 48 * 1024},
        )

    def get_current_device(self):
        return self  # Triton keeps the kernels of each device apart.

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source, _):
        def launch(*arguments):
            own = arguments[-len(source.fn.arg_names) :]
            addresses = [a.data_ptr() if torch.is_tensor(a) else a for a in own]
            self.launched.append((source, arguments[:3], addresses))

        return launch


@pytest.fixture
def card(request):
    """Its `compiled` lists each kernel that Triton compiles, or reads from its cache on disk."""
    card, compile_ = Card(getattr(request, "param", 90)), triton.compiler.compile

    def recorded(*arguments, **options):
        card.compiled.append(compile_(*arguments, **options))
        return card.compiled[-1]

    with (
        mock.patch.dict(vars(triton.runtime.driver)),
        mock.patch.object(triton.compiler, "compile", recorded),
    ):
        triton.runtime.driver.set_active(card)
        yield card


def both_ways(operation, shape, dtype=torch.float32, others=(), **update):
    """On tensors without memory, which may have any size."""
    kept = [n for a, n in enumerate(shape) if a not in getattr(operation, "reduced", ())]
    weights = {Normalize: ("mean", "variance", "gamma", "beta"), BatchNorm: ("gamma", "beta")}
    forward = Step(operation, ("x", *weights.get(type(operation), ()), *others), **update)

    def argument(name):
        if name in ("x", "dy", "residual", "mask"):
            return torch.empty(shape, dtype=torch.bool if name == "mask" else dtype, device="meta")
        return torch.empty(kept, device="meta")

    for step in (forward, forward.backward()):
        run(step, [argument(name) for name in step.arguments])


def assert_fit(kernel, tmp_path, vector_bits):
    """No spill, no atomic, 64-bit offsets, and accesses to large tensors `vector_bits` wide."""
    ir, ptx, source = kernel.asm["ttir"], kernel.asm["ptx"], kernel.src
    constants = {source.fn.arg_names[i]: value for (i,), value in source.constants.items()}
    label = f"{source.name} {constants}"
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    assert (usage["STACK"], usage["LOCAL"]) == ("0", "0"), label
    assert not re.search(r"\b(atom|red)\.|\.volatile|\.acquire|\.f64", ptx), label

    # Only an index within a tile may have 32 bits, and no 32-bit product may grow into an offset.
    products = set(re.findall(r"(%\w+) = arith.muli .* : (?:i32|tensor<\w+xi32>)", ir))
    assert not products & set(re.findall(r"(?:arith.extsi|tt.addptr %\w+,) (%\w+)", ir)), label

    if constants.get("VECTOR", 1) > 1:
        bits = re.findall(r"(ld|st)\.global(?:\.v(\d))?\.[bf](\d+)", ptx)
        wide = [kind for kind, count, size in bits if int(count or 1) * int(size) == vector_bits]
        wide += ["ld"] * (len(re.findall(r"cp\.async\S+global .*, 0x10,", ptx)) // STAGES.value)
        loads, stores = expected_vectors(source, constants)
        assert wide.count("ld") >= loads, label
        assert wide.count("st") >= stores, label


def expected_vectors(source, constants):
    """The vector loads and stores of one thread, if none of its accesses is narrower."""
    if source.name != "cross_map":
        tensors = {"measure_parts": (1, 0), "sum_parts": (3, 2)}.get(source.name, (2, 1))
        return [8 // constants["VECTOR"] * count for count in tensors]
    width, run = constants["VECTOR"] if constants["LAST"] else 1, constants["RUN"]
    before, after = constants["BEFORE"], constants["AFTER"]
    reaches = [(before, after)]
    if "dy" not in constants:
        reaches = [(after, before), (before + after,) * 2]
    return sum(-(-n // width) for reach in reaches for n in (*reach, run)), run // width


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("card", [80, 90], indirect=True)
def test_batch_norm(card, dtype, tmp_path):
    layouts = [((9, 64), (0,)), ((9, 3), (0,)), ((9, 3, 64), (0, 2))]
    for (shape, reduced), others in itertools.product(layouts, [(), ("mask",)]):
        both_ways(BatchNorm(reduced, 1e-3), shape, dtype, others)
    # Four passes, each for two layouts, with and without vectors and a mask, and two poolings.
    assert len(card.compiled) == 4 * 8 + 2
    for kernel in card.compiled:
        assert_fit(kernel, tmp_path, 128)


@pytest.mark.parametrize(
    ("window", "dtype"),
    [*itertools.product([(2, 2)], DTYPES), ((4, 4), torch.float32), ((0, 4), torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize("card", [80, 90], indirect=True)
def test_cross_map(card, window, dtype, tmp_path):
    for shape in [(9, 64), (9, 11), (9, 11, 64)]:
        both_ways(CrossMapNorm((1,), window, 1, 0.75, 1), shape, dtype)
    assert (len(card.launched), len(card.compiled)) == (3 * 2, (4 if sum(window) < 5 else 3) * 2)
    for i, kernel in enumerate(card.compiled):
        assert_fit(kernel, tmp_path, 128 if i < 4 else 32 * dtype.itemsize)


@pytest.mark.parametrize("first_length", [7, 64])
@pytest.mark.parametrize("axis", [1, 2])
def test_no_batch_size_length_or_option_compiles_anything(card, axis, first_length):
    def train(batch, length, activation="linear", others=(), **update):
        shape, reduced = (
            ((batch, 24, length), (0, 2)) if axis == 1 else ((batch, length, 24), (0, 1))
        )
        both_ways(BatchNorm(reduced, 1e-3, Activation(activation)), shape, others=others, **update)
        both_ways(Normalize(reduced, 1, Activation(activation)), shape, others=others)
        both_ways(CrossMapNorm((axis,), (2, 2), batch, 0.75, 1), shape)

    train(5, first_length)
    card.compiled.clear()
    card.launched.clear()
    sizes = [*itertools.product([1, 2, 16, 33], [1, 3, 4, 16, 1000]), (2**31, 1), (1, 2**31 + 1)]
    for batch, length in sizes:
        train(batch, length)
    for activation in FORMULAS:
        train(5, 7, activation, ("residual",), rate=0.01, state=STATE)
    assert card.compiled == []
    assert len(card.launched) == (len(sizes) + len(FORMULAS)) * (3 + 3 + 1 + 2 + 1 + 1)


def test_a_repeated_call_launches_what_triton_would(card, monkeypatch):
    step = Step(BatchNorm((0,), 1e-3), ("x", "gamma", "beta", "mask"))
    memory, weights, mask = torch.ones(73), torch.ones(8), torch.ones((9, 1), dtype=torch.bool)
    aligned, shifted = ([x.view(9, 8), weights, weights, mask] for x in (memory[:-1], memory[1:]))
    monkeypatch.setattr(torch, "empty", functools.cache(torch.empty))  # The same addresses.
    monkeypatch.setattr(launching, "launch", looked_up := mock.Mock(wraps=launching.launch))
    execute, calls = dispatch.bind(step, aligned), []
    for arguments in shifted, aligned, aligned, shifted:
        execute(arguments)
        calls.append((card.launched[-3:], looked_up.call_count))
    assert [count for _, count in calls] == [3, 6, 6, 9]
    assert calls[2][0] == calls[1][0]
    assert calls[3][0] == calls[0][0]
    assert calls[0][0][0][0] is not calls[1][0][0][0]  # A shifted `x` has its own variant.
