"""A short list of likely tokens from each row of draft logits, in one pass over the vocabulary.

Token ids are dealt round-robin into buckets and each bucket keeps its best. The best token always
survives, and the r-th with probability about exp(-r / BUCKETS). No sort or merge is needed.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import murmur3_uniform32

from vllm_dflash.spec_decode.batch import Batch

BUCKETS = 256
LANES = 32  # buckets per program


class Candidates(NamedTuple):
    """[requests, rows per request, BUCKETS]"""

    ids: Tensor  # in the drafter's vocabulary
    scores: Tensor  # logits; for a sampled request, over its temperature and with its noise


@triton.jit
def _noise(seed: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The noise that vLLM will add to the target's logit, so that both pick alike."""
    u = murmur3_uniform32(seed, position, token)
    return -tl.log(tl.where(u < 1e-3, u, -tl.log(tl.maximum(1.0 - u, 6e-8))))


@triton.jit(do_not_specialize=["per_request", "level", "level_step"])
def _shortlist(
    out_ids: tl.tensor, out_scores: tl.tensor, logits: tl.tensor, logits_stride: tl.tensor,
    vocab: tl.tensor, to_target: tl.tensor, state_rows: tl.tensor, reaches: tl.tensor,
    computed: tl.tensor, temperatures: tl.tensor, seeds: tl.tensor, per_request: tl.tensor,
    level: tl.tensor, level_step: tl.tensor, BUCKETS: tl.constexpr, LANES: tl.constexpr,
    DEALS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) // (BUCKETS // LANES)
    bucket = tl.program_id(0) % (BUCKETS // LANES) * LANES + tl.arange(0, LANES)
    request = row // per_request
    if tl.load(reaches + request) == 0:
        return
    temperature, seed = tl.load(temperatures + request), tl.load(seeds + request)
    position = tl.load(computed + tl.load(state_rows + request))
    position += level + row % per_request * level_step
    logits += row.to(tl.int64) * logits_stride

    offsets = tl.arange(0, DEALS)[:, None] * BUCKETS + bucket[None, :]
    best = tl.full((DEALS, LANES), float("-inf"), tl.float32)
    best_id = offsets
    for first in range(0, vocab, DEALS * BUCKETS):
        ids = first + offsets
        score = tl.load(logits + ids, mask=ids < vocab, other=float("-inf")).to(tl.float32)
        if temperature != 0.0:
            token = ids
            if to_target is not None:
                token += tl.load(to_target + ids, mask=ids < vocab, other=0).to(tl.int32)
            score = score / temperature + _noise(seed, position, token)
        better = score > best  # false for NaN
        best, best_id = tl.where(better, score, best), tl.where(better, ids, best_id)
    top = tl.max(best, axis=0)
    top_id = tl.min(tl.where(best == top[None, :], best_id, vocab), axis=0)
    tl.store(out_ids + row * BUCKETS + bucket, tl.minimum(top_id, vocab - 1))
    tl.store(out_scores + row * BUCKETS + bucket, top)


def shortlist(
    logits: Tensor, to_target: Tensor | None, batch: Batch, level: int | None = None
) -> Candidates:
    """`logits` is [requests, rows, vocabulary]: all rows at `level`, or else one per level."""
    requests, per_request, vocab = logits.shape
    flat = logits.flatten(0, 1)
    shape = (requests, per_request, BUCKETS)
    out = Candidates(
        flat.new_empty(shape, dtype=torch.int32), flat.new_empty(shape, dtype=torch.float32)
    )
    # Without a GPU, every program costs more than any of its work.
    lanes = LANES if logits.is_cuda else BUCKETS
    _shortlist[(len(flat) * BUCKETS // lanes,)](
        *out, flat, flat.stride(0), vocab, to_target,
        batch.row, batch.reach, batch.computed, batch.draft_temperature, batch.seed,
        per_request, level or 0, int(level is None), BUCKETS, lanes, 128, num_warps=8,
    )  # fmt: skip
    return out
