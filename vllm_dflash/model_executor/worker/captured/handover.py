"""Hands a captured step's results to one of vLLM's block speculators, which drafts for the next."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_dflash.model_executor.worker.delegated import Delegated
from vllm_dflash.model_executor.worker.output import LateDraft
from vllm_dflash.spec_decode.step.interfaces import StepInputs
from vllm_dflash.spec_decode.step.step import CapturedStep


class VerifiedBatch(NamedTuple):
    """What such a speculator reads of an `InputBatch`. The host's counts are upper bounds."""

    num_reqs: int
    num_tokens: int
    num_scheduled_tokens: np.ndarray
    seq_lens_cpu_upper_bound: Tensor
    idx_mapping: Tensor
    query_start_loc: Tensor
    positions: Tensor


class Handover:
    """`locate` before the step's commit, and `draft` after it."""

    def __init__(
        self, runner: GPUModelRunner, speculator: Delegated, step: CapturedStep, late: LateDraft
    ) -> None:
        self.late_draft = late
        self.runner = runner
        self.speculator = speculator
        self.step = step
        self.num_rejected = torch.zeros_like(step.verdict.num_sampled)
        self.idx_mapping = torch.zeros_like(self.num_rejected, dtype=torch.int64)
        self.query_start_loc = runner.input_buffers.query_start_loc

    def stage(self) -> None:
        """The body of a graph."""
        step = self.step
        num_sampled = step.verdict.num_sampled
        num_verified = step.verdict.packed[:, 1]
        self.num_rejected.copy_((num_verified + 1 - num_sampled) * (num_sampled > 0))
        self.idx_mapping.copy_(step.batch.idx_mapping[: len(self.idx_mapping)])
        self.query_start_loc.copy_(step.rows.query_start_loc)
        # Requests may leave some of the budget unused, and those rows must not be stored.
        self.speculator._context_slot_mappings[:, : len(step.rows.positions)] = PAD_SLOT_ID

    def locate(self, num_reqs: int) -> None:
        self.step.graphs.run(self.stage)
        self.runner.block_tables.gather_block_tables(
            self.idx_mapping[:num_reqs],
            num_reqs_padded=num_reqs,
            num_computed_tokens=self.step.batch.num_computed_tokens,
        )

    def draft(self, inputs: StepInputs, num_tokens: int, scheduled: SchedulerOutput) -> None:
        step = self.step
        idx_mapping = inputs.idx_mapping
        num_scheduled = inputs.num_fixed + inputs.max_draft_len
        depth = 0 if scheduled.skip_drafts else scheduled.num_spec_tokens_to_schedule
        states = self.runner.req_states
        assert self.runner.sampler is not None
        sampling = self.runner.sampler.sampling_states
        num_reqs = len(idx_mapping)
        batch = VerifiedBatch(
            num_reqs,
            num_tokens,
            num_scheduled,
            torch.from_numpy(states.num_computed_tokens_np[idx_mapping] + num_scheduled),
            self.idx_mapping[:num_reqs],
            self.query_start_loc[: num_reqs + 1],
            step.rows.positions[:num_tokens],
        )
        last, aux = step.hidden_states
        with self.runner.draft_context():
            drafts = self.speculator.draft(
                batch,
                attn_metadata=None,
                slot_mappings=None,
                last_hidden_states=last[:num_tokens],
                aux_hidden_states=None if aux is last else [aux[:num_tokens]],
                num_sampled=step.verdict.num_sampled[:num_reqs],
                num_rejected=self.num_rejected[:num_reqs],
                last_sampled=states.last_sampled_tokens,
                next_prefill_tokens=states.next_prefill_tokens,
                temperature=sampling.temperature.gpu,
                seeds=sampling.seeds.gpu,
                num_speculative_tokens=depth,
            )
        if depth < self.speculator.depth:
            drafts[:, depth:] = -1
        states.draft_tokens[batch.idx_mapping] = drafts
