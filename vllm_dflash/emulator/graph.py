"""CUDA graphs without CUDA: record tensor ops and kernel launches, replay them on the same memory.

As on a GPU, no Python runs on replay. Host values are frozen at capture, and a buffer that is
rebound instead of written in place goes stale.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
HOST_READS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default)


def reads_on_host(op: Any, args: tuple) -> bool:
    """Whether a GPU would have to send a value back: a scalar, or the size of the result."""
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return op in HOST_READS


def pinned(value: Any) -> Any:
    """Keep the memory and shape that each tensor has now, as a graph's pointers do."""
    if type(value) in (list, tuple):  # torch's tree_map would take a third of a capture's time
        return type(value)(map(pinned, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a record that a kernel takes whole
        return value._make(map(pinned, value))
    if type(value) is dict:
        return {name: pinned(item) for name, item in value.items()}
    return value.detach() if isinstance(value, torch.Tensor) else value


class Graph(TorchDispatchMode):
    capturing: "Graph | None" = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.steps: list[tuple[Callable, tuple, dict, list]] = []

    def record(self, function: Callable, args: tuple, kwargs: dict, results: list) -> None:
        self.steps.append(pinned((function, args, kwargs, results)))

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "vllm":  # Python behind an op name: record what it launches
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # `to`, `reshape`, `contiguous`: a view or a copy, depending on the input
                return op.decompose(*args, **kwargs)
        if reads_on_host(op, args):
            raise RuntimeError(f"a tensor was read on the host during graph capture, by {op}")
        result = op(*args, **kwargs)
        if "empty" in op.__name__:
            result.zero_()  # kernels don't run during capture, but ops indexed by their output do
        elif not (op.is_view or torch.Tag.inplace_view in op.tags):
            self.record(op, args, kwargs, [] if op._schema.is_mutable else tree_leaves(result))
        return result

    def replay(self) -> None:
        with torch.inference_mode():
            for function, args, kwargs, results in self.steps:
                fresh = tree_leaves(function(*args, **kwargs))
                for kept, new in zip(results, fresh, strict=False):
                    if isinstance(kept, torch.Tensor):
                        kept.copy_(new)

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        Graph.capturing = self
        self.__enter__()

    def capture_end(self) -> None:
        self.__exit__(None, None, None)
        Graph.capturing = None

    def reset(self) -> None:
        self.steps.clear()


@contextlib.contextmanager
def capture(graph: Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def kernel(function: Callable) -> Callable:
    """Make `function` one opaque graph step. It may read tensors, and writes only in place."""

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if Graph.capturing is None:
            return function(*args, **kwargs)
        with _disable_current_modes():  # as on a GPU, captured kernels do not run yet
            return Graph.capturing.record(function, args, kwargs, [])

    return launch
