"""Collectives between emulated ranks: Gloo's, captured into graphs as NCCL's are."""

import contextlib
from collections.abc import Iterator

import torch
from vllm.distributed.parallel_state import GraphCaptureContext, GroupCoordinator

from vllm_dflash.emulator.graph import kernel

COLLECTIVES = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast")


@contextlib.contextmanager
def graph_capture(
    group: GroupCoordinator, context: GraphCaptureContext | None = None
) -> Iterator[GraphCaptureContext]:
    """vLLM's own insists on a CUDA communicator, whose buffers it has to register."""
    yield context or GraphCaptureContext(torch.cuda.Stream())


def install() -> None:
    GroupCoordinator.graph_capture = graph_capture
    for name in COLLECTIVES:
        setattr(torch.distributed, name, kernel(getattr(torch.distributed, name)))
