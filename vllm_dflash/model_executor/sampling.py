"""Sampling the target at every verified row, exactly as plain decoding would sample it."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.min_p import apply_min_p
from vllm.v1.worker.gpu.sample.states import SamplingStates
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.kernels.accept import match_chains
from vllm_dflash.spec_decode.kernels.nucleus import redraw_outside_nucleus

USUAL_LOGPROBS = 20  # vLLM's default for `max_logprobs`


def filters(states: SamplingStates, rows: np.ndarray) -> bool:
    """Whether any of these requests narrows its distribution."""
    narrowed = (states.top_p.np[rows] < 1) | (states.top_k.np[rows] < states.vocab_size)
    return bool(
        ((narrowed | (states.min_p.np[rows] > 0)) & (states.temperature.np[rows] > 0)).any()
    )


def sample(
    logits: Tensor, request: Tensor, positions: Tensor, batch: Batch, filtered: bool, fp64: bool
) -> Tensor:
    """For the captured step. `request` is each row's batch position."""
    noise = request, batch.temperature, batch.seed, positions
    draw = partial(gumbel_sample, is_drafting=False, use_fp64=fp64)
    if not filtered:
        return draw(logits, *noise, apply_temperature=True)
    logits = logits.float().contiguous()
    apply_temperature(logits, request, batch.temperature)
    apply_min_p(logits, request, batch.min_p)
    top_k, top_p = (values.index_select(0, request) for values in (batch.top_k, batch.top_p))
    cut = top_k < logits.shape[1]  # vLLM's top-p is quick only on what top-k has left
    logits = apply_top_k_top_p(logits, top_k, top_p.where(cut, 1.0), has_topp_only_rows=False)
    tokens = draw(logits, *noise, apply_temperature=False)
    redraw_outside_nucleus(tokens, logits, top_p.where(~cut, 1.0), request, positions, batch, fp64)
    return tokens


def logprobs(
    chunks: Iterable[tuple[Tensor, Tensor]], count: int, starts: list[int], mode: str
) -> LogprobsTensors:
    """From logits and their sampled tokens. Starts a copy to the host."""
    scores = [
        compute_topk_scores(logits, count, tokens.long(), logits_mode=mode == "raw_logits")
        for logits, tokens in chunks
    ]
    return LogprobsTensors.cat(scores, starts).to_cpu_nonblocking()


def compile_logprobs(vocab_size: int, dtype: torch.dtype, device: torch.device) -> None:
    """vLLM warms up one count of logprobs, but its kernel is compiled for each power of two."""
    tokens = torch.zeros(1, dtype=torch.int64, device=device)
    for each in {dtype, torch.float32}:  # raw logits, and processed ones
        logits = torch.zeros(1, vocab_size, dtype=each, device=device)
        for count in range(min(USUAL_LOGPROBS + 1, vocab_size)):
            compute_topk_scores(logits, count, tokens)


class MatchingSampler(RejectionSampler):
    """For the general step. Our drafts share the target's noise, which vLLM's rule forbids."""

    shown: Tensor | None = None  # by state row: the drafts that grammars saw, if they saw any

    def _verify(
        self,
        logits: Tensor,
        draft_logits: Any,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Not the sampler's own `sample`, which may draw other noise than the drafts did.
        processed = self.sampler.apply_sampling_params(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            pos,
            draft_sampled,
            expanded_local_pos,
            seq_lens_upper_bound_np,
        )
        states = self.sampler.sampling_states
        picks = gumbel_sample(
            processed,
            expanded_idx_mapping,
            states.temperature.gpu,
            states.seeds.gpu,
            pos,
            apply_temperature=False,
            is_drafting=False,
            use_fp64=self.sampler.use_fp64_gumbel,
        )
        width = self.num_speculative_steps + 1
        sampled, num_sampled = match_chains(picks, draft_sampled, cu_num_logits, width)
        if self.shown is not None:
            num_sampled = torch.minimum(num_sampled, self.shown[idx_mapping] + 1)
        if (trace := self.sampler.trace_replay_state) is not None:
            trace.apply_trace_to_verified(
                sampled, num_sampled, draft_sampled, cu_num_logits, idx_mapping
            )
        return processed, sampled, num_sampled


def reserve_filter_workspace(vocab_size: int, device: torch.device) -> None:
    """vLLM's top-k kernel replaces its workspace when a batch outgrows it; graphs cannot follow."""
    rows = 256 if device.type == "cuda" else 1
    top_k = torch.ones(rows, dtype=torch.int32, device=device)
    apply_top_k_top_p(torch.randn(rows, vocab_size, device=device), top_k, top_k.float())
