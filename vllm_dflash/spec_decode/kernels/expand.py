"""One depth of drafting: Markov bias, penalties, softmax, confidence, and the likeliest paths."""

from typing import NamedTuple

from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool
from vllm_dflash.spec_decode.kernels.calibration import GRADES, bin_of, odds_step
from vllm_dflash.spec_decode.kernels.candidates import LISTED, Candidates, noise_of
from vllm_dflash.spec_decode.kernels.penalties import output_counts, penalise
from vllm_dflash.spec_decode.kernels.text import PENALTIES, text_of
from vllm_dflash.spec_decode.nodes import BEAM, POOL
from vllm_dflash.spec_decode.rules import Penalties

UNIT = tl.constexpr(1024.0)  # of `Pool.cost`, per nat
NOTHING = tl.constexpr((1 << 19) - 1)  # a cost and an index share one int32


class Markov(NamedTuple):
    """A bias on each candidate from the token before it."""

    embeds: Tensor  # [vocabulary, rank] or, unless `by_token`, [requests * beam, rank]
    by_token: bool
    unembeds: Tensor  # [draft vocabulary, rank]
    confidence: Tensor | None = None  # [requests]: the head's logit, less the embedding's part
    confidence_weight: Tensor | None = None  # [rank]


@triton.jit
def _penalised(
    score: tl.tensor, token: tl.tensor, node: tl.tensor, pool: Pool, batch: Batch,
    penalties: Penalties, level: tl.tensor, POOL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[parents, candidates]: the scores as the target's penalties will leave them."""
    request = tl.program_id(0)
    real = token < batch.vocab_size
    counts = output_counts(penalties, batch, request, token, real)
    for _ in range(level):
        counts += (token == tl.load(pool.token + request * POOL + node)[:, None]).to(tl.int32)
        node = tl.load(pool.parent + request * POOL + node)
    # A repetition penalty scales the logit, so the noise and the temperature must come off first.
    temperature = tl.load(batch.draft_temperature + request)
    scale = tl.where(temperature == 0.0, 1.0, temperature)
    text, context = text_of(batch, request)
    noise = noise_of(tl.load(batch.seeds + request), context + level, token)
    noise = tl.where(temperature == 0.0, 0.0, noise)
    logits = penalise((score - noise) * scale, token, counts, real, penalties, batch, request)
    return logits / scale + noise


@triton.jit(do_not_specialize=["request_stride", "beam_stride", "sure_stride", "level", "beam"])
def _expand(
    pool: Pool, batch: Batch, penalties: Penalties, ids: tl.tensor, scores: tl.tensor,
    request_stride: tl.tensor, beam_stride: tl.tensor, to_target: tl.tensor, embeds: tl.tensor,
    unembeds: tl.tensor, sure: tl.tensor, sure_stride: tl.tensor, sure_weight: tl.tensor,
    level: tl.tensor, beam: tl.tensor, RANK: tl.constexpr, BY_TOKEN: tl.constexpr,
    CHUNK: tl.constexpr, BEAM: tl.constexpr, LISTED: tl.constexpr, POOL: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    if tl.load(batch.reach + request) == 0:
        return
    lane, entry = tl.arange(0, BEAM), tl.arange(0, LISTED)
    above = request * POOL + (level - 1) * beam + lane
    drafted = (lane < beam) & (level > 0)
    start = tl.load(pool.cost + above, mask=drafted, other=NOTHING)
    start = tl.where((level == 0) & (lane == 0), 0, start)
    alive = start < NOTHING
    ids += request * request_stride
    at = request * request_stride + lane[:, None] * beam_stride + entry[None, :]
    score = tl.load(scores + at, mask=alive[:, None], other=0.0)

    temperature = tl.load(batch.draft_temperature + request)
    grade = tl.zeros((BEAM,), tl.int32)
    if RANK > 0:
        if BY_TOKEN:
            text, context = text_of(batch, request)
            before = tl.load(pool.token + above, mask=drafted, other=0)
            before = tl.where(level == 0, tl.load(text + context), before)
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
    if tl.load(batch.steered + request) & PENALTIES != 0:
        offered = tl.load(ids + lane[:, None] * beam_stride + entry[None, :], alive[:, None], 0)
        if to_target is not None:
            offered += tl.load(to_target + offered).to(tl.int32)
        node = (level - 1) * beam + tl.where(alive, lane, 0)
        score = _penalised(score, offered, node, pool, batch, penalties, level, POOL)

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
        real &= token < batch.vocab_size  # the drafter's vocabulary may be padded further
        token, cost = tl.where(real, token, 0), tl.where(real, cost, NOTHING)
    step = odds_step(tl.exp((tl.gather(start, parent, 0) - cost) / UNIT))
    bin = bin_of(batch, request, tl.gather(grade, parent, 0), step)
    parent = tl.where(level == 0, -1, (level - 1) * beam + tl.where(real, parent, 0))
    here = above + beam
    tl.store(pool.token + here, token, mask=lane < beam)
    tl.store(pool.parent + here, parent, mask=lane < beam)
    tl.store(pool.depth + here, level + 1, mask=lane < beam)
    tl.store(pool.needs + here, level + 1, mask=lane < beam)
    tl.store(pool.cost + here, cost, mask=lane < beam)
    tl.store(pool.bin + here, tl.where(real, bin, -1), mask=lane < beam)


def expand(
    pool: Pool,
    batch: Batch,
    penalties: Penalties,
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
        pool, batch, penalties, *candidates, candidates.ids.stride(0), LISTED * (rows > 1),
        to_target, embeds, unembeds, sure, 0 if sure is None else sure.stride(0), sure_weight,
        level, beam, rank, by_token, 64, BEAM, LISTED, POOL, num_warps=8,
    )  # fmt: skip
