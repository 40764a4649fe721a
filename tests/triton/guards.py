"""A pytest plug-in that watches every load and store in Triton's interpreter.

Each buffer of a launch, scratch included, is moved between two guard bands, and an access outside
the buffers fails the test before it happens. So does a race: an element that one program writes
and another touches. New buffers start as NaN, so an element that nobody wrote shows in the results.
"""

import os
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BAND = 1 << 16
NOBODY, SEVERAL = -1, -2


class Launch(NamedTuple):
    kernel: str
    bytes_moved: int


class Buffer:
    def __init__(self, tensor):
        self.original, self.size = tensor, tensor.numel()
        assert tensor.is_contiguous()
        banded = tensor.new_zeros(self.size + 2 * BAND)
        self.tensor = banded[BAND:-BAND].view(tensor.shape).copy_(tensor.detach())
        self.start, self.end = self.tensor.data_ptr(), self.tensor.data_ptr() + tensor.nbytes
        self.reader, self.writer = np.full((2, self.size), NOBODY)

    def touch(self, addresses, program, writes):
        assert addresses.max() < self.end, "an access in a guard band"
        i = (addresses - self.start) // self.tensor.itemsize
        for users in (self.writer[i], self.reader[i])[: 1 + writes]:
            assert ((users == NOBODY) | (users == program)).all(), "a race between programs"
        if writes:
            assert len(np.unique(i)) == len(i), "a race within a store"
            self.writer[i] = program
        else:
            alone = (self.reader[i] == NOBODY) | (self.reader[i] == program)
            self.reader[i] = np.where(alone, program, SEVERAL)


def round_as_a_gpu_does(monkeypatch):
    """The interpreter truncates to bfloat16, and mistakes its subnormals."""
    import triton.language as tl
    from triton.runtime import interpreter

    def convert(values, source, target, _):
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.view(ml_dtypes.bfloat16).astype("float32")
        assert (source, target) == (tl.float32, tl.bfloat16)
        return values.astype(ml_dtypes.bfloat16)

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def patch_the_language_once(monkeypatch):
    """The interpreter redoes that for each call within a kernel, which is most of its time."""
    from triton.runtime import interpreter

    patch, run, done = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_once(function):
        if function.__module__ not in done:
            done.add(function.__module__)
            return patch(function)

    def run_afresh(*arguments, **options):
        done.clear()
        return run(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.InterpretedFunction, "run", run_afresh)


def watch(monkeypatch):
    """Guard every launch from now on. Returns the list to which each is added."""
    import torch
    from triton.runtime import interpreter

    from keras_norm.kernels.triton import launching

    builder, launch, launches = interpreter.interpreter_builder, launching.launch, []
    load, store, buffers, moved = builder.create_masked_load, builder.create_masked_store, {}, [0]

    def check(pointers, mask, writes):
        inside = np.broadcast_to(mask.data.astype(bool), pointers.data.shape)
        addresses = pointers.data[inside].astype("int64")
        if addresses.size:
            found = [b for b in buffers.values() if b.start <= addresses.min() < b.end]
            assert found, "an access in a guard band"
            found[0].touch(addresses, builder.grid_idx[0], writes)
            moved[0] += addresses.size * found[0].tensor.itemsize

    def checked_load(pointers, mask, *others):
        check(pointers, mask, writes=False)
        return load(pointers, mask, *others)

    def checked_store(pointers, value, mask, *others):
        check(pointers, mask, writes=True)
        return store(pointers, value, mask, *others)

    def guarded_launch(kernel, programs, operands, *others):
        buffers.clear()
        operands, moved[0] = dict(operands), 0
        for name in kernel.arg_names:
            if isinstance(tensor := operands[name], torch.Tensor):
                if (key := (tensor.data_ptr(), tensor.numel())) not in buffers:
                    buffers[key] = Buffer(tensor)
                operands[name] = buffers[key].tensor
        with np.errstate(all="ignore"):
            launch(kernel, programs, operands, *others)
        for buffer in buffers.values():
            if (buffer.writer != NOBODY).any():
                buffer.original.data.copy_(buffer.tensor)
        launches.append(Launch(kernel.__name__, moved[0]))

    def new_nans(*arguments, **options):
        new = empty(*arguments, **options)
        return new.fill_(np.nan) if new.is_floating_point() else new

    empty = torch.empty
    monkeypatch.setattr(torch, "empty", new_nans)
    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", checked_store)
    monkeypatch.setattr(launching, "launch", guarded_launch)
    round_as_a_gpu_does(monkeypatch)
    patch_the_language_once(monkeypatch)
    return launches


@pytest.fixture(autouse=True)
def launches(request):
    """The launches of this test, in the interpreter. A test marked `unguarded` is left alone."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield watch(monkeypatch) if INTERPRETED and "unguarded" not in request.keywords else None


def pytest_configure(config):
    config.addinivalue_line("markers", "unguarded: runs Triton's interpreter without guard bands")
