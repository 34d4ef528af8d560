"""A short list of likely tokens from each row of draft logits, in one pass over the vocabulary.

Runs of KEEP token ids are dealt round-robin into buckets, and each bucket keeps its KEEP best. A
likely token is rarely lost, and no sort or merge is needed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_dflash.compat import murmur3_uniform32, tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.kernels.text import text_of

LISTED = 256
KEEP = 4  # with 1, likely tokens displace each other often enough to cost trees 2-3%
LANES = 32  # entries of a list that one program makes


class Candidates(NamedTuple):
    """[requests, rows per request, LISTED]"""

    ids: Tensor  # in the drafter's vocabulary
    scores: Tensor  # logits, but see `shortlist`

    def row(self, index: int) -> "Candidates":
        return Candidates(*(part[:, index : index + 1] for part in self))


@triton.jit
def noise_of(seed: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The noise that vLLM will add to the target's logit, so that both pick alike."""
    u = murmur3_uniform32(seed, position, token)
    return -tl.log(tl.where(u < 1e-3, u, -tl.log(tl.maximum(1.0 - u, 6e-8))))


@triton.jit(do_not_specialize=["first_request", "per_request", "level", "level_step"])
def _shortlist(
    out_ids: tl.tensor, out_scores: tl.tensor, logits: tl.tensor, logits_stride: tl.tensor,
    vocab: tl.tensor, to_target: tl.tensor, batch: Batch, first_request: tl.tensor,
    per_request: tl.tensor, level: tl.tensor, level_step: tl.tensor, LISTED: tl.constexpr,
    LANES: tl.constexpr, KEEP: tl.constexpr, DEALS: tl.constexpr, NOISED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) // (LISTED // LANES)
    start = tl.program_id(0) % (LISTED // LANES) * LANES
    request = first_request + row // per_request
    if tl.load(batch.max_draft_len + request) == 0:
        return
    temperature = tl.load(batch.draft_temperature + request)
    seed = tl.load(batch.seeds + request)
    _, position = text_of(batch, request)
    position += level + row % per_request * level_step
    logits += row.to(tl.int64) * logits_stride

    offsets = tl.arange(0, DEALS)[:, None] * LISTED + start + tl.arange(0, LANES)[None, :]
    best = tl.full((DEALS, LANES), float("-inf"), tl.float32)
    best_id = offsets
    for first in range(0, vocab, DEALS * LISTED):
        ids = first + offsets
        score = tl.load(logits + ids, mask=ids < vocab, other=float("-inf")).to(tl.float32)
        if NOISED:  # noqa: SIM102 - this test is made when compiling
            if temperature != 0.0:
                token = ids
                if to_target is not None:
                    token += tl.load(to_target + ids, mask=ids < vocab, other=0).to(tl.int32)
                score = score / temperature + noise_of(seed, position, token)
        better = score > best  # false for NaN
        best = tl.where(better, score, best)
        best_id = tl.where(better, ids, best_id)

    best = tl.reshape(best, (DEALS, LANES // KEEP, KEEP))
    best_id = tl.reshape(best_id, (DEALS, LANES // KEEP, KEEP))
    out = row * LISTED + start + tl.arange(0, LANES // KEEP) * KEEP
    for i in tl.static_range(KEEP):
        top = tl.max(tl.max(best, axis=2), axis=0)
        tied = tl.where(best == top[None, :, None], best_id, vocab)
        top_id = tl.min(tl.min(tied, axis=2), axis=0)
        tl.store(out_ids + out + i, tl.minimum(top_id, vocab - 1))
        tl.store(out_scores + out + i, top)
        best = tl.where(best_id == top_id[None, :, None], float("-inf"), best)


def shortlist(
    logits: Tensor,
    to_target: Tensor | None,
    batch: Batch,
    level: int | None = None,
    *,
    noised: bool = True,
    first_request: int = 0,
) -> Candidates:
    """`logits` is [requests, rows, vocabulary]: all rows at `level`, or else one per level.

    If `noised`, a sampled request lists the tokens that its noise favours, and its scores are
    `logit / temperature + noise`.
    """
    requests, per_request, vocab = logits.shape
    flat = logits.flatten(0, 1)
    shape = (requests, per_request, LISTED)
    out = Candidates(
        flat.new_empty(shape, dtype=torch.int32), flat.new_empty(shape, dtype=torch.float32)
    )
    # Without a GPU, every program costs more than any of its work.
    lanes = LANES if logits.is_cuda else LISTED
    deals = min(128, triton.next_power_of_2(triton.cdiv(vocab, LISTED)))
    _shortlist[(len(flat) * LISTED // lanes,)](
        out_ids=out.ids,
        out_scores=out.scores,
        logits=flat,
        logits_stride=flat.stride(0),
        vocab=vocab,
        to_target=to_target,
        batch=batch,
        first_request=first_request,
        per_request=per_request,
        level=level or 0,
        level_step=int(level is None),
        LISTED=LISTED,
        LANES=lanes,
        KEEP=KEEP,
        DEALS=deals,
        NOISED=noised,
        num_warps=8,
    )
    return out
