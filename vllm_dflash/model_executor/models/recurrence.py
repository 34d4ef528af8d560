"""Recurrent layers that can take part in the captured step."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from vllm_dflash.model_executor.models.delta_net.backend import DeltaNetBackend
from vllm_dflash.model_executor.models.delta_net.recurrence import DeltaNetRecurrence
from vllm_dflash.model_executor.models.lfm2.conv import ShortConvBackend
from vllm_dflash.model_executor.models.lfm2.recurrence import ShortConvRecurrence
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Rows, Verdict
from vllm_dflash.spec_decode.step.interfaces import Shape


class Recurrence(Protocol):
    """One object for all of a target's recurrent layers."""

    def __init__(self, runner: GPUModelRunner, batch: Batch) -> None: ...

    def before(
        self,
        scheduled: SchedulerOutput,
        req_ids: Sequence[str],
        idx_mapping: np.ndarray,
        num_fixed: np.ndarray,
    ) -> None:
        """On the host, before a step's graphs. All but `scheduled` are in batch order."""

    def metadata(self, rows: Rows, shape: Shape) -> dict[str, Any]:
        """By layer, inside the forward graph."""

    def commit(self, rows: Rows, verdict: Verdict, num_reqs: int) -> None:
        """Inside a graph, after acceptance: leave the state of the accepted path."""

    def serve_fallback(self, rows: Rows) -> None:
        """The fallback is about to replay a forward graph for chains. Commit when vLLM does.

        Of `rows`, it fills only the parts that vLLM's `InputBuffers` have too.
        """


def recurrence_type(group: AttentionGroup) -> type[Recurrence] | None:
    if group.backend is DeltaNetBackend:
        return DeltaNetRecurrence
    return ShortConvRecurrence if group.backend is ShortConvBackend else None
