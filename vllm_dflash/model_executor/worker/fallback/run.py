"""Takes one scheduled batch through vLLM's own step, with our plan and drafts, and times it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

from vllm_dflash.model_executor.messages import Order
from vllm_dflash.model_executor.models.hybrids.recurrence import Recurrence
from vllm_dflash.model_executor.worker.fallback.connector import transferring
from vllm_dflash.model_executor.worker.fallback.drafts import ChainDrafts
from vllm_dflash.model_executor.worker.fallback.memory import LogitsBlock
from vllm_dflash.model_executor.worker.fallback.shared_graphs import SharedGraphs
from vllm_dflash.model_executor.worker.fallback.widths import shared_width, trimmed
from vllm_dflash.model_executor.worker.output import (
    Interval,
    LateDraft,
    Measures,
    PendingOutput,
    extend_output,
    mark,
)
from vllm_dflash.spec_decode.policy.plan import Limits


class Fallback:
    """The runner calls each method from the same point of vLLM's step, in this order."""

    def __init__(
        self,
        runner: GPUModelRunner,
        limits: Limits,
        logits_block: LogitsBlock,
        drafts: ChainDrafts | None,
        recurrence: Recurrence | None,
        late_draft: LateDraft,
    ) -> None:
        """With no `drafts`, those of vLLM's own speculator are verified as they are."""
        self.limits = limits
        self.logits_block = logits_block
        self.drafts = drafts
        self.recurrence = recurrence
        self.late_draft = late_draft
        self.use_mla = runner.model_config.use_mla
        manager = runner.cudagraph_manager
        self.ragged = manager is not None and manager.varlen_decode
        self.shared = manager if isinstance(manager, SharedGraphs) else None
        # Of the step that is running.
        self.order: Order | None = None  # None for vLLM's warm-up and dummy steps
        self.marks: list[torch.Event] = []
        self.forecast: np.ndarray | None = None
        self.missed_graph = False

    def begin(self, scheduled: SchedulerOutput, order: Order | None) -> SchedulerOutput:
        """Returns what vLLM is to run."""
        self.order = order
        if order is None:
            # vLLM's warm-up drafts in full for a whole batch, and the cache loses its peak.
            requests = max(len(scheduled.scheduled_spec_decode_tokens), 1)
            return trimmed(scheduled, cdiv(self.logits_block.rows, requests))
        width = shared_width(scheduled, order) if self.use_mla else order.plan.width
        return trimmed(scheduled, width)

    def before_dispatch(
        self, scheduled: SchedulerOutput, state: BatchReqState | None, uniform: int | None
    ) -> int | None:
        """Returns the width by which vLLM may pick a graph. A dummy batch has no `state`."""
        if self.shared:
            self.shared.expect(scheduled, state)
        # A ragged graph splits an idle data-parallel rank's dummy batch unevenly.
        return None if state is None and self.ragged else uniform

    def prepare_inputs(
        self,
        prepare: Callable[[], InputBatch],
        scheduled: SchedulerOutput,
        state: BatchReqState,
        mode: CUDAGraphMode,
    ) -> InputBatch:
        """Draft, then have vLLM `prepare` its rows."""
        self.missed_graph = mode != CUDAGraphMode.FULL
        if self.recurrence:
            rows = self.shared.step.rows if self.shared and not self.missed_graph else None
            self.recurrence.before_fallback(scheduled, state, rows)
        self.marks = [mark()]
        self.forecast = self.drafts.draft(state, self.order) if self.drafts else None
        self.marks.append(mark())
        batch = prepare()
        if self.drafts:
            self.drafts.show_drafts(batch, scheduled.has_structured_output_spec_decode)
        return batch

    def sample(self, sample: Callable[[], Any], batch: InputBatch) -> Any:
        if self.order is not None:
            self.logits_block.expect(len(batch.logits_indices))
        sampled = sample()
        self.marks.append(mark())
        return sampled

    def commit(
        self,
        aux_hidden_states: list[Tensor],
        num_tokens: int,
        num_sampled: Tensor,
        metadata: Any,
        draft_layers: Sequence[Any],
    ) -> None:
        """Bring our sources of drafts up to the tokens that vLLM has committed."""
        assert self.drafts is not None
        with transferring(draft_layers, metadata):
            self.drafts.commit(aux_hidden_states, num_tokens, num_sampled)

    def report(self, stock: Any, batch: InputBatch) -> PendingOutput:
        """vLLM's output, with what the policy needs to know."""
        started, drafted, sampled = self.marks
        draft: Interval | None = Interval(started, drafted)
        verify = Interval(drafted, sampled)
        if self.limits.delegated:
            draft = self.late_draft.ended(sampled)
            verify = Interval(started, sampled)
        measures = Measures(draft, verify, self.missed_graph, self.forecast)
        drafts = batch.num_draft_tokens_per_req

        def read() -> ModelRunnerOutput:
            output = extend_output(stock.get_output())
            output.report = measures.read()
            if output.num_verified_tokens_per_req is None:
                counts = [0] * len(output.req_ids) if drafts is None else drafts.tolist()
                output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = counts
            return output

        return PendingOutput(read, stock)
