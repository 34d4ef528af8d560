"""CUDA graphs of plain functions."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

Call = tuple[Any, ...]  # a function, then its arguments


class Graphs:
    """A function must keep its results in buffers that outlive it: all graphs share one pool."""

    def __init__(self) -> None:
        self.captured: dict[Call, torch.cuda.CUDAGraph] = {}
        self.misses = 0

    def run(self, function: Callable[..., None], *arguments: Hashable) -> None:
        """Replay this call's graph or, if it has none, make the call."""
        if (graph := self.captured.get((function, *arguments))) is not None:
            graph.replay()
        else:
            self.misses += 1
            function(*arguments)
