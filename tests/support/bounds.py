"""On the emulator, fails a kernel of ours that reads or writes outside the tensor it was given.

Stricter than compute-sanitizer, to which a neighbouring tensor in torch's pool is valid memory.
A pointer that a kernel loads from a table has no known tensor, and is not checked.
"""

import functools

import numpy as np
import torch

from vllm_dflash import emulator

EXTENT = "extent"  # on a pointer's handle: its tensor's first byte, and the one past its last


def extent_of(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return start, start + (last + 1) * tensor.element_size() * (tensor.numel() > 0)


def carrying(method, source):
    """The result points into the same tensor as argument `source`."""

    def wrapper(self, *args):
        result = method(self, *args)
        if extent := args[source].attr.get(EXTENT):
            result.attr[EXTENT] = extent
        return result

    return wrapper


def checking(method, pointers_at, mask_at):
    def wrapper(self, *args):
        if extent := args[pointers_at].attr.get(EXTENT):
            addresses, mask = np.broadcast_arrays(args[pointers_at].data, args[mask_at].data)
            start, end = extent
            offsets = addresses[mask.astype(bool)] - np.uint64(start)  # too low wraps round
            if offsets.size and offsets.max() >= end - start:
                byte = offsets.max().astype(np.int64)
                raise IndexError(f"out of bounds: byte {byte} of a tensor of {end - start}")
        return method(self, *args)

    return wrapper


@functools.cache
def install():
    from triton.runtime import interpreter

    emulator.install()  # first, as it replaces some of what we wrap
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    convert, prepare, ours = interpreter._implicit_cvt, executor._init_args_hst, False

    def launching(self, *args):
        nonlocal ours
        ours = self.fn.__module__.startswith(("vllm_dflash.", "tests."))
        return prepare(self, *args)

    def tagging(argument):
        value = convert(argument)
        if ours and isinstance(argument, torch.Tensor):
            value.handle.attr[EXTENT] = extent_of(argument)
        return value

    executor._init_args_hst, interpreter._implicit_cvt = launching, tagging
    for name, source in dict(addptr=0, broadcast=0, expand_dims=0, splat=1).items():
        setattr(builder, f"create_{name}", carrying(getattr(builder, f"create_{name}"), source))
    builder.create_masked_load = checking(builder.create_masked_load, 0, 1)
    builder.create_masked_store = checking(builder.create_masked_store, 0, 2)
    builder.create_atomic_rmw = checking(builder.create_atomic_rmw, 1, 3)
