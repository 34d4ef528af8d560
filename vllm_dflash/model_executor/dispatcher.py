"""The runner's steps: each is run as the scheduler's order says, by our step or by vLLM's."""

from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

from vllm_dflash.model_executor.general import GeneralStep, trimmed
from vllm_dflash.model_executor.messages import Order, order_of
from vllm_dflash.model_executor.output import Measures, PendingOutput, Span, extend_output, mark
from vllm_dflash.model_executor.step import CapturedStep
from vllm_dflash.model_executor.tally import Tally
from vllm_dflash.spec_decode.policy.plan import Limits


class Dispatcher(GPUModelRunner):
    limits: Limits
    decode_query_len: int

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.tally = Tally()
        self.general: GeneralStep | None = None  # None while vLLM's own speculator drafts
        self.step: CapturedStep | None = None
        # The step between `execute_model` and `sample_tokens`.
        self.order: Order | None = None
        self.pending: PendingOutput | None = None
        self.marks: list[torch.Event] = []
        self.forecast: np.ndarray | None = None
        self.missed_graph = False
        self.late_draft: Span | None = None

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self.order = order = order_of(scheduler_output)
        if order is not None and order.captured:
            assert self.step is not None
            self.finish_requests(scheduler_output)
            self.free_states(scheduler_output)
            self.add_requests(scheduler_output)
            self.update_requests(scheduler_output)
            self.block_tables.apply_staged_writes()
            self.pending = self.step.run(scheduler_output, order)
            return None
        if order is not None:
            scheduler_output = trimmed(scheduler_output, order.plan.width)
        return super().execute_model(scheduler_output, *args, **kwargs)

    def gather_batch_req_state(self, *args: Any) -> Any:
        # vLLM sorts a prompt chunk of the full width ahead of requests that verify no drafts.
        # Mamba-like layers then take those for prompts too, and do not roll them back.
        width, self.decode_query_len = self.decode_query_len, 1
        try:
            state, uniform = super().gather_batch_req_state(*args)
        finally:
            self.decode_query_len = width
        # A ragged graph splits an idle data-parallel rank's dummy batch unevenly.
        ragged_dummy = state is None and getattr(self.cudagraph_manager, "varlen_decode", False)
        return state, None if ragged_dummy else uniform

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, state: BatchReqState, shape: Any, *args: Any
    ) -> InputBatch:
        self.marks = [mark()]
        self.missed_graph = shape.cg_mode != CUDAGraphMode.FULL
        self.forecast = self.general.draft(state, self.order) if self.general else None
        self.marks.append(mark())
        batch = super().prepare_inputs(scheduler_output, state, shape, *args)
        if self.general:
            self.general.show_drafts(batch, scheduler_output.has_structured_output_spec_decode)
        return batch

    def sample(self, *args: Any) -> Any:
        sampled = super().sample(*args)
        self.marks.append(mark())
        return sampled

    def _get_num_drafted_and_verified(self, input_batch: InputBatch) -> Any:
        return (None, None) if self.general else super()._get_num_drafted_and_verified(input_batch)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        pending, self.pending = self.pending or self._sample_general(grammar_output), None
        if pending is None or (order := self.order) is None:
            return pending
        return PendingOutput(lambda: self.tally.count(order, pending.get_output()), pending)

    def _sample_general(self, grammar_output: GrammarOutput | None) -> PendingOutput | None:
        if self.execute_model_state is None:
            return None
        drafts = self.execute_model_state.input_batch.num_draft_tokens_per_req
        stock: Any = super().sample_tokens(grammar_output)
        started, drafted, sampled = self.marks
        draft: Span | None = Span(started, drafted)
        if self.general is None:  # waiting for this step's drafter would hold up its output
            draft, self.late_draft = self.late_draft, Span(sampled, mark())
        measures = Measures(draft, Span(drafted, sampled), self.missed_graph, self.forecast)
        limits = self.limits if self.order is None else None

        def finish() -> ModelRunnerOutput:
            output = extend_output(stock.get_output())
            output.report, output.limits = measures.read(), limits
            if output.num_verified_tokens_per_req is None:
                counts = [0] * len(output.req_ids) if drafts is None else drafts.tolist()
                output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = counts
            return output

        return PendingOutput(finish, stock)
