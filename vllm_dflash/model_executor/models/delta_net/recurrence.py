"""The gated delta nets on the captured step: see `recurrence.Recurrence`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_dflash.model_executor.models.delta_net.state import DeltaNetModelState
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Rows, Verdict
from vllm_dflash.spec_decode.step.interfaces import Kernel, Shape


class DeltaNetRecurrence:
    def __init__(self, runner: GPUModelRunner, batch: Batch) -> None:
        state = runner.model_state
        assert isinstance(state, DeltaNetModelState)
        self.nets, self.mrope = state.nets, state.mrope
        self.requests, self.batch = runner.req_states, batch

    def before(
        self,
        scheduled: SchedulerOutput,
        req_ids: Sequence[str],
        idx_mapping: np.ndarray,
        num_fixed: np.ndarray,
    ) -> None:
        self.nets.find_checkpoints(scheduled, self.requests, req_ids, idx_mapping, num_fixed)
        if self.mrope:
            self.mrope.update(self.requests.prefill_len.np)

    def metadata(self, rows: Rows, shape: Shape) -> dict[str, Any]:
        tree = None if shape.kernel is Kernel.BACKEND else rows  # the fallback lays out none
        sizes = shape.num_tokens, shape.max_query_len
        return self.nets.metadata(self.batch, rows.query_start_loc, *sizes, tree)

    def commit(self, rows: Rows, verdict: Verdict, num_reqs: int) -> None:
        self.nets.commit(verdict.num_sampled[:num_reqs], verdict.path)

    def serve_fallback(self, rows: Rows) -> None:
        """The model state commits every step of the fallback, whoever's graph it replays."""
