"""One depth of a beam search: score each node's children, and keep the likeliest paths.

A child's score starts as the drafter's logit. It then takes the effect of the token before it, the
request's penalties and sampling noise, a softmax and any hints.
"""

from typing import NamedTuple

from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.drafting.calibration import (
    GRADES,
    bin_of,
    hinted_kind,
    odds_step,
    sort_of,
)
from vllm_dflash.spec_decode.kernels.drafting.candidates import LISTED, Candidates, noise_of
from vllm_dflash.spec_decode.kernels.drafting.fitting import MAX_SLOPE, PARAMS
from vllm_dflash.spec_decode.kernels.drafting.hints import (
    Hints,
    credit,
    mix,
    next_copied,
    offers_after,
)
from vllm_dflash.spec_decode.kernels.drafting.successor_table import OFFERS, SuccessorTable
from vllm_dflash.spec_decode.kernels.drafting.transitions import (
    Edges,
    Markov,
    edge_scores,
    markov_bias,
)
from vllm_dflash.spec_decode.kernels.sampling.penalties import penalise_drafts
from vllm_dflash.spec_decode.kernels.text import PENALTIES, text_of
from vllm_dflash.spec_decode.nodes import BEAM, POOL
from vllm_dflash.spec_decode.rules import Penalties

UNIT = tl.constexpr(1024.0)  # of `Pool.cost`, per nat
NO_PATH = tl.constexpr((1 << 19) - 1)  # the largest cost that shares one int32 with an index
RANK_CHUNK = 64


class Guide(NamedTuple):
    """What shapes a drafter's probabilities, besides its own logits."""

    log_params: Tensor  # `Fit.log_params`
    hints: Hints | None = None  # read only in a step whose header says `successors`


class Vocabulary(NamedTuple):
    """A drafter's, where it is not the target's."""

    to_target: Tensor  # what to add to each of its ids
    to_draft: Tensor  # its id for each of the target's, or -1


@skippable
@triton.jit(
    do_not_specialize=[
        "request_stride", "beam_stride", "num_embeds", "confidence_stride", "gate_stride", "levels",
        "level", "beam",
    ],
    do_not_specialize_on_alignment=["confidence"],
)  # fmt: skip
def _expand(
    pool: Pool, batch: Batch, penalties: Penalties, ids: tl.tensor, scores: tl.tensor,
    request_stride: tl.tensor, beam_stride: tl.tensor, to_target: tl.tensor, to_draft: tl.tensor,
    embeds: tl.tensor, num_embeds: tl.tensor, unembeds: tl.tensor, confidence: tl.tensor,
    confidence_stride: tl.tensor, confidence_weight: tl.tensor, gate: tl.tensor,
    gate_stride: tl.tensor, edges: Edges, levels: tl.tensor, log_params: tl.tensor,
    table: SuccessorTable, matches: tl.tensor, level: tl.tensor, beam: tl.tensor,
    NOISED: tl.constexpr, RANK: tl.constexpr, BY_TOKEN: tl.constexpr, TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr, SCANNERS: tl.constexpr, CHUNK: tl.constexpr, BEAM: tl.constexpr,
    LISTED: tl.constexpr, POOL: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    if tl.load(batch.max_draft_len + request) == 0:
        return
    text, context = text_of(batch, request)
    temperature = tl.load(batch.draft_temperature + request)
    seed = tl.load(batch.seeds + request)
    log_params += sort_of(batch, request) * PARAMS
    draft_temperature = temperature * tl.exp(tl.load(log_params))

    # Each lane holds one parent. At level 0 the root is the only one.
    lane = tl.arange(0, BEAM)
    entry = tl.arange(0, LISTED)
    above = request * POOL + (level - 1) * beam + lane
    drafted = (lane < beam) & (level > 0)
    parent_cost = tl.load(pool.cost + above, mask=drafted, other=NO_PATH)
    parent_cost = tl.where((level == 0) & (lane == 0), 0, parent_cost)
    alive = parent_cost < NO_PATH
    node = tl.where(alive & drafted, (level - 1) * beam + lane, -1)
    ids += request * request_stride
    scores += request * request_stride
    at = lane[:, None] * beam_stride + entry[None, :]
    score = tl.load(scores + at, mask=alive[:, None], other=0.0)

    grade = tl.zeros((BEAM,), tl.int32)
    if BY_TOKEN:
        previous = tl.load(pool.token + above, mask=drafted, other=0)
        previous = tl.where(level == 0, tl.load(text + context), previous)
    else:
        previous = request * beam + lane
    if edges is not None:
        row = request * levels + level
        score = edge_scores(score, edges, row, level, previous, TOP_K, PADDED_K, LISTED)
    if RANK > 0:
        wanted = entry >= 0
        if gate is not None:  # a selector's list has few tokens left, so read only theirs
            gate += request * gate_stride
            wanted = tl.load(scores + entry) > float("-inf")
        # A fine-tuned target may have tokens that the drafter lacks.
        known = alive & (previous < num_embeds)
        bias, logit = markov_bias(
            embeds, unembeds, gate, confidence_weight, previous, known, tl.load(ids + entry),
            wanted, RANK, CHUNK, BEAM, LISTED,
        )  # fmt: skip
        if NOISED:
            bias /= tl.where(temperature == 0.0, 1.0, temperature)
        score += bias
        if confidence is not None:
            chance = tl.sigmoid(logit + tl.load(confidence + request * confidence_stride))
            grade = tl.where(chance > 0, tl.minimum(chance * GRADES, GRADES - 1.0), 0.0)  # not NaN
            grade = grade.to(tl.int32)

    penalised = tl.load(batch.steered + request) & PENALTIES != 0
    noise = tl.zeros((BEAM, LISTED), tl.float32)
    if penalised | (temperature != 0.0):
        listed = tl.load(ids + at, alive[:, None], 0)
        if to_target is not None:
            listed += tl.load(to_target + listed).to(tl.int32)
        if temperature != 0.0:
            noise = noise_of(seed, context + level, listed)
            if NOISED:
                score = (score - noise) * temperature  # the bare logits again
        if penalised:
            score = penalise_drafts(score, listed, node, pool, batch, penalties, level, POOL)
        # The target takes the largest of logit + temperature * noise. The worse the drafter
        # guesses those logits, the less of that noise it should take.
        score += draft_temperature * noise

    score -= tl.max(score, axis=1)[:, None]
    nll = tl.log(tl.sum(tl.exp(score), axis=1))[:, None] - score  # minus the log-probability
    nll += tl.where(score < 0, 1 / UNIT, 0.0)  # so that the best child wins even after rounding
    mean_noise = tl.zeros((BEAM,), tl.float32)
    if temperature != 0.0:
        mean_noise = tl.sum(tl.exp(-nll) * noise, axis=1)
    if matches is not None:
        hinted = tl.load(batch.successors) != 0
        offers = tl.zeros((BEAM, OFFERS), tl.int32)
        mass = tl.zeros((BEAM, OFFERS), tl.float32)
        copied = lane * 0 - 1
        copy_param = level * 0
        if hinted:
            next_token, copy_param = next_copied(batch, matches, level, SCANNERS)
            on_copy = alive & (tl.load(pool.needs + above, mask=drafted, other=0) == 0)
            copied = tl.where(on_copy, next_token, -1)
            offers, mass = offers_after(
                pool, batch, penalties, table, log_params, node, alive, copied, copy_param, level,
                BEAM, POOL,
            )  # fmt: skip
            nll = mix(nll, ids + lane * beam_stride, to_draft, offers, mass, BEAM)

    # A path's cost and its index share one int32, so one reduction finds both.
    nll *= UNIT
    nll = tl.where(nll < NO_PATH, tl.maximum(nll, 0.0), NO_PATH)  # NaN too
    total = tl.minimum(parent_cost[:, None] + nll.to(tl.int32), NO_PATH)
    keys = total * (BEAM * LISTED) + lane[:, None] * LISTED + entry[None, :]
    # The loop only reads the keys, so they stay in registers.
    keys = tl.reshape(keys, (BEAM * LISTED,), can_reorder=True)
    picked = tl.zeros((BEAM,), tl.int32)
    best = level * 0 - 1
    for i in range(beam):
        best = tl.min(tl.where(keys > best, keys, 0x7FFFFFFF))
        picked = tl.where(lane == i, best, picked)

    # From here on, each lane holds one child.
    cost = picked // (BEAM * LISTED)
    parent = picked // LISTED % BEAM
    real = (lane < beam) & (cost < NO_PATH)
    token = tl.load(ids + parent * beam_stride + picked % LISTED, mask=real, other=0)
    if to_target is not None:
        token += tl.load(to_target + token).to(tl.int32)
    probability = tl.exp((tl.gather(parent_cost, parent, 0) - cost) / UNIT)
    share = tl.zeros((BEAM,), tl.float32)
    slopes = tl.zeros((BEAM, PARAMS), tl.float32)
    needs = lane * 0 + level + 1
    if matches is not None:  # noqa: SIM102 - this test is made when compiling
        if hinted:
            token, share, slopes = credit(
                token, probability, parent, picked % LISTED, offers, mass, copy_param, BEAM
            )
            needs = tl.where(token == tl.gather(copied, parent, 0), 0, needs)
    real &= token < batch.vocab_size  # the drafter's vocabulary may be padded further
    token = tl.where(real, token, 0)
    cost = tl.where(real, cost, NO_PATH)

    param = tl.arange(0, PARAMS)[None, :]
    if temperature != 0.0:
        # A higher draft temperature favours the tokens whose noise is above the mean.
        centred = noise_of(seed, context + level, token) - tl.gather(mean_noise, parent, 0)
        slope = (1.0 - share) * draft_temperature * centred
        slopes = tl.where(param == 0, slope[:, None], slopes)
    slopes /= tl.maximum(1.0 - probability, 0.02)[:, None]  # now those of the log-odds
    slopes = tl.where(tl.abs(slopes) <= MAX_SLOPE, slopes, 0.0)  # NaN too
    kind = hinted_kind(share, tl.gather(grade, parent, 0))
    bin = bin_of(batch, request, kind, odds_step(probability))
    parent = tl.where(level == 0, -1, (level - 1) * beam + tl.where(real, parent, 0))
    here = above + beam
    tl.store(pool.token + here, token, mask=lane < beam)
    tl.store(pool.parent + here, parent, mask=lane < beam)
    tl.store(pool.depth + here, level + 1, mask=lane < beam)
    tl.store(pool.needs + here, needs, mask=lane < beam)
    tl.store(pool.cost + here, cost, mask=lane < beam)
    tl.store(pool.bin + here, tl.where(real, bin, -1), mask=lane < beam)
    tl.store(pool.probability + here, probability, mask=lane < beam)
    tl.store(pool.slopes + here[:, None] * PARAMS + param, slopes, mask=(lane < beam)[:, None])


def expand(
    pool: Pool,
    batch: Batch,
    penalties: Penalties,
    candidates: Candidates,
    vocabulary: Vocabulary | None,
    guide: Guide,
    level: int,
    beam: int,
    transition: Markov | Edges | None = None,
    *,
    noised: bool = True,
) -> None:
    """Write the `beam` likeliest children of the nodes above `level` into the pool.

    Each parent has its own row of `candidates`, or all share a single row. `noised` is as it was
    for `shortlist`, and false for `Edges`.
    """
    requests, rows, _ = candidates.ids.shape
    markov = transition if isinstance(transition, Markov) else None
    edges = transition if isinstance(transition, Edges) else None
    confidence = markov.confidence if markov else None
    gate = markov.gate if markov else None
    top_k = edges.ids.shape[-1] if edges else 1
    _expand[(requests,)](
        pool=pool,
        batch=batch,
        penalties=penalties,
        ids=candidates.ids,
        scores=candidates.scores,
        request_stride=candidates.ids.stride(0),
        beam_stride=LISTED * (rows > 1),
        to_target=vocabulary and vocabulary.to_target,
        to_draft=vocabulary and vocabulary.to_draft,
        embeds=markov and markov.embeds,
        num_embeds=len(markov.embeds) if markov else 0,
        unembeds=markov and markov.unembeds,
        confidence=confidence,
        confidence_stride=0 if confidence is None else confidence.stride(0),
        confidence_weight=markov and markov.confidence_weight,
        gate=gate,
        gate_stride=0 if gate is None else gate.stride(0),
        edges=edges,
        levels=edges.ids.shape[1] if edges else 0,
        log_params=guide.log_params,
        table=guide.hints and guide.hints.table,
        matches=guide.hints and guide.hints.matches,
        level=level,
        beam=beam,
        NOISED=noised,
        RANK=markov.embeds.shape[1] if markov else 0,
        BY_TOKEN=markov.by_token if markov else edges is not None,
        TOP_K=top_k,
        PADDED_K=triton.next_power_of_2(top_k),
        SCANNERS=guide.hints.matches.shape[1] if guide.hints else 0,
        CHUNK=RANK_CHUNK,
        BEAM=BEAM,
        LISTED=LISTED,
        POOL=POOL,
        num_warps=8,
    )
