"""One depth of drafting: Markov bias, softmax, confidence and the pick of the likeliest paths."""

from typing import NamedTuple

from torch import Tensor
from vllm.triton_utils import tl, triton

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool
from vllm_dflash.spec_decode.kernels.calibration import GRADES, bin_of, odds_step
from vllm_dflash.spec_decode.kernels.candidates import LISTED, Candidates
from vllm_dflash.spec_decode.shapes import BEAM, POOL

UNIT = tl.constexpr(1024.0)  # of `Pool.cost`, per nat
NOTHING = tl.constexpr((1 << 19) - 1)  # a cost and an index share one int32


class Markov(NamedTuple):
    """A bias on each candidate from the token before it."""

    embeds: Tensor  # [vocabulary, rank] or, unless `by_token`, [requests * beam, rank]
    by_token: bool
    unembeds: Tensor  # [draft vocabulary, rank]
    confidence: Tensor | None = None  # [requests]: the head's logit, less the embedding's part
    confidence_weight: Tensor | None = None  # [rank]


@triton.jit(do_not_specialize=["request_stride", "beam_stride", "sure_stride", "level", "beam"])
def _expand(
    tokens: tl.tensor, parents: tl.tensor, costs: tl.tensor, bins: tl.tensor, ids: tl.tensor,
    scores: tl.tensor, request_stride: tl.tensor, beam_stride: tl.tensor, to_target: tl.tensor,
    state_rows: tl.tensor, reaches: tl.tensor, computed: tl.tensor, text: tl.tensor,
    text_stride: tl.tensor, temperatures: tl.tensor, embeds: tl.tensor, unembeds: tl.tensor,
    sure: tl.tensor, sure_stride: tl.tensor, sure_weight: tl.tensor, level: tl.tensor,
    beam: tl.tensor, RANK: tl.constexpr, BY_TOKEN: tl.constexpr, CHUNK: tl.constexpr,
    BEAM: tl.constexpr, LISTED: tl.constexpr, POOL: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    if tl.load(reaches + request) == 0:
        return
    lane, entry = tl.arange(0, BEAM), tl.arange(0, LISTED)
    above = request * POOL + (level - 1) * beam + lane
    drafted = (lane < beam) & (level > 0)
    start = tl.load(costs + above, mask=drafted, other=NOTHING)
    start = tl.where((level == 0) & (lane == 0), 0, start)
    alive = start < NOTHING
    ids += request * request_stride
    at = request * request_stride + lane[:, None] * beam_stride + entry[None, :]
    score = tl.load(scores + at, mask=alive[:, None], other=0.0)

    temperature = tl.load(temperatures + request)
    grade = tl.zeros((BEAM,), tl.int32)
    if RANK > 0:
        if BY_TOKEN:
            state = tl.load(state_rows + request).to(tl.int64)
            anchor = tl.load(text + state * text_stride + tl.load(computed + state))
            before = tl.where(level == 0, anchor, tl.load(tokens + above, mask=drafted, other=0))
        else:
            before = request * beam + lane
        after = tl.load(ids + entry)
        bias = tl.zeros((BEAM, LISTED), tl.float32)
        opinion = tl.zeros((BEAM,), tl.float32)
        for first in range(0, RANK, CHUNK):
            part = first + tl.arange(0, CHUNK)
            inside = part[None, :] < RANK
            left = tl.load(
                embeds + before[:, None] * RANK + part[None, :], alive[:, None] & inside, 0.0
            )
            right = tl.load(unembeds + after[:, None] * RANK + part[None, :], inside, 0.0)
            bias += tl.dot(left, tl.trans(right))
            if sure_weight is not None:
                weight = tl.load(sure_weight + part[None, :], inside, 0.0)
                opinion += tl.sum(left.to(tl.float32) * weight, axis=1)
        score += bias / tl.where(temperature == 0.0, 1.0, temperature)
        if sure is not None:
            opinion = tl.sigmoid(opinion + tl.load(sure + request * sure_stride))
            grade = tl.where(opinion > 0, tl.minimum(opinion * GRADES, GRADES - 1.0), 0.0)
            grade = grade.to(tl.int32)

    score -= tl.max(score, axis=1)[:, None]
    surprise = (tl.log(tl.sum(tl.exp(score), axis=1))[:, None] - score) * UNIT
    surprise = tl.where(surprise < NOTHING, tl.maximum(surprise, 0.0), NOTHING)  # NaN too
    total = tl.minimum(start[:, None] + surprise.to(tl.int32), NOTHING)
    keys = total * (BEAM * LISTED) + lane[:, None] * LISTED + entry[None, :]
    picked = tl.zeros((BEAM,), tl.int32)
    for i in range(beam):
        best = tl.min(tl.min(keys, axis=1), axis=0)
        picked = tl.where(lane == i, best, picked)
        keys = tl.where(keys == best, 0x7FFFFFFF, keys)

    cost, parent = picked // (BEAM * LISTED), picked // LISTED % BEAM
    real = (lane < beam) & (cost < NOTHING)
    token = tl.load(ids + parent * beam_stride + picked % LISTED, mask=real, other=0)
    if to_target is not None:
        token += tl.load(to_target + token).to(tl.int32)
    step = odds_step(tl.exp((tl.gather(start, parent, 0) - cost) / UNIT))
    bin = bin_of((temperature != 0.0).to(tl.int32), tl.gather(grade, parent, 0), step)
    parent = tl.where(level == 0, -1, (level - 1) * beam + tl.where(real, parent, 0))
    here = above + beam
    tl.store(tokens + here, token, mask=lane < beam)
    tl.store(parents + here, parent, mask=lane < beam)
    tl.store(costs + here, cost, mask=lane < beam)
    tl.store(bins + here, tl.where(real, bin, -1), mask=lane < beam)


def expand(
    pool: Pool,
    batch: Batch,
    candidates: Candidates,
    to_target: Tensor | None,
    level: int,
    beam: int,
    markov: Markov | None = None,
) -> None:
    """Write the `beam` likeliest children of the nodes above `level` into the pool.

    Each parent has its own row of `candidates`, or all share a single row.
    """
    requests, rows, _ = candidates.ids.shape
    embeds, by_token, unembeds, sure, sure_weight = markov or (None, False, None, None, None)
    rank = 0 if embeds is None else embeds.shape[1]
    _expand[(requests,)](
        pool.token, pool.parent, pool.cost, pool.bin,
        *candidates, candidates.ids.stride(0), LISTED * (rows > 1), to_target,
        batch.row, batch.reach, batch.computed, batch.text, batch.text.stride(0),
        batch.draft_temperature, embeds, unembeds, sure, 0 if sure is None else sure.stride(0),
        sure_weight, level, beam, rank, by_token, 64, BEAM, LISTED, POOL, num_warps=8,
    )  # fmt: skip
