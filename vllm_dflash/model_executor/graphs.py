"""CUDA graphs of plain functions, all in one pool."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from vllm.compilation.counter import compilation_counter
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import graph_capture
from vllm.platforms import current_platform

Call = tuple[Any, ...]  # a function, then its arguments


class Graphs:
    """A function must keep its results in buffers that outlive it: the pool is shared."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        self.config, self.device = config, device
        self.captured: dict[Call, torch.cuda.CUDAGraph] = {}
        self.misses = 0

    def capture(self, calls: Iterable[Call]) -> None:
        """Give the largest first, so that the others reuse its memory."""
        with graph_capture(self.device) as context:
            for call in calls:
                function, *arguments = call
                if self.device.type == "cuda":  # the emulator has nothing to compile
                    function(*arguments)
                graph = torch.cuda.CUDAGraph()
                with (
                    capture_pool(current_platform.get_global_graph_pool(), self.config) as pool,
                    torch.cuda.graph(graph, pool, stream=context.stream),
                ):
                    function(*arguments)
                self.captured[call] = graph
                compilation_counter.num_cudagraph_captured += 1

    def run(self, function: Callable[..., None], *arguments: Hashable) -> None:
        """Replay this call's graph or, if it has none, make the call."""
        if (graph := self.captured.get((function, *arguments))) is not None:
            graph.replay()
        else:
            self.misses += 1
            function(*arguments)
