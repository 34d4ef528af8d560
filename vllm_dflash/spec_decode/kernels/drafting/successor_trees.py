"""Grow each request's drafts from the table of successors: a whole beam search in one launch."""

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.drafting.calibration import bin_of, odds_step
from vllm_dflash.spec_decode.kernels.drafting.candidates import noise_of
from vllm_dflash.spec_decode.kernels.drafting.expand import UNIT
from vllm_dflash.spec_decode.kernels.drafting.successor_table import (
    OFFERS,
    ORDERS,
    SuccessorTable,
    keys_of,
    lines_of,
    merge_offers,
    softmax_lines,
)
from vllm_dflash.spec_decode.kernels.sampling.penalties import output_counts, penalise
from vllm_dflash.spec_decode.kernels.text import PENALTIES, text_of
from vllm_dflash.spec_decode.nodes import POOL, Span
from vllm_dflash.spec_decode.rules import Penalties

TRUST = tl.constexpr(1.1)  # the log of a line's weight over that of the next shorter run
HOPELESS = tl.constexpr(6 * 1024)  # as a `Pool.cost`: one path in 400


@triton.jit
def _blend(token: tl.tensor, logits: tl.tensor, BEAM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[parents, OFFERS]: each token once, and its weight over all the lines; 0 for a repeat."""
    mass = softmax_lines(token, logits, tl.exp(tl.arange(0, ORDERS).to(tl.float32) * TRUST))
    token = tl.reshape(token, (BEAM, OFFERS))
    return token, merge_offers(token, tl.reshape(mass, (BEAM, OFFERS)))


@triton.jit
def _of_parent(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values[None, :], 0), axis=1)


@skippable
@triton.jit(do_not_specialize=["depth", "beam"])
def _grow(
    pool: Pool, batch: Batch, table: SuccessorTable, penalties: Penalties, depth: tl.tensor,
    beam: tl.tensor, BEAM: tl.constexpr, POOL: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    lane = tl.arange(0, BEAM)
    depth = tl.minimum(depth, tl.load(batch.max_draft_len + request))
    if depth == 0:
        return
    text, context = text_of(batch, request)
    scope = tl.load(table.scopes + tl.load(batch.idx_mapping + request))
    temperature = tl.load(batch.draft_temperature + request)
    seed = tl.load(batch.seeds + request)
    penalised = tl.load(batch.steered + request) & PENALTIES != 0

    # The beam: each path's cost and last three tokens. It starts as the root alone.
    start = tl.where(lane == 0, 0, HOPELESS)
    pos = context + 0 * lane
    last = tl.load(text + pos)
    second = tl.load(text + pos - 1, pos > 0, -1)
    third = tl.load(text + pos - 2, pos > 1, -1)
    level = depth * 0
    while (level < depth) & (tl.min(start) < HOPELESS):
        alive = start < HOPELESS
        above = (level - 1) * beam
        keys = keys_of(scope, last, second, third)
        offered, logits = lines_of(table, keys, alive, batch.vocab_size)
        if penalised:
            counts = output_counts(penalties, batch, request, offered, offered >= 0)
            node = above + lane
            for _ in range(level):
                drafted = tl.load(pool.token + request * POOL + node, alive, -1)
                counts += (offered == drafted[:, None, None]).to(tl.int32)
                node = tl.load(pool.parent + request * POOL + node, alive, 0)
            logits = penalise(logits, offered, counts, offered >= 0, penalties, batch, request)
        # The longest run that has a line says how far to trust them: it is the draft's kind.
        grade = tl.where(tl.max(offered, axis=2) >= 0, tl.arange(0, ORDERS)[None, :], 0)
        token, mass = _blend(offered, logits, BEAM)

        # The target takes the largest of logit + temperature * noise. The noise is known and the
        # logits are only guessed, so the guess keeps its spread at any temperature.
        score = tl.log(tl.maximum(mass, 1e-30))
        if temperature != 0.0:
            score += temperature * noise_of(seed, context + level, tl.maximum(token, 0))
        score = tl.where(mass > 0, score, -1e9)
        score -= tl.max(score, axis=1)[:, None]
        nll = (tl.log(tl.sum(tl.exp(score), axis=1))[:, None] - score) * UNIT
        nll = tl.where((mass > 0) & (nll < HOPELESS), tl.maximum(nll, 0.0), HOPELESS)
        total = start[:, None] + nll.to(tl.int32)

        # A cost and an index share one int32, so one reduction finds both.
        index = lane[:, None] * OFFERS + tl.arange(0, OFFERS)[None, :]
        ranked = tl.reshape(total * (BEAM * OFFERS) + index, (BEAM * OFFERS,))
        picked = tl.zeros((BEAM,), tl.int32) + HOPELESS * BEAM * OFFERS
        best = tl.min(ranked)
        count = depth * 0
        while (count < beam) & (best < HOPELESS * BEAM * OFFERS):
            picked = tl.where(lane == count, best, picked)
            best = tl.min(tl.where(ranked > best, ranked, 0x7FFFFFFF))
            count = count + 1

        cost = picked // (BEAM * OFFERS)
        parent = picked // OFFERS % BEAM
        chosen = parent[:, None] == lane[None, :]
        added = tl.gather(tl.reshape(token, (BEAM * OFFERS,)), picked % (BEAM * OFFERS), 0)
        step = odds_step(tl.exp((_of_parent(start, chosen) - cost) / UNIT))
        bin = bin_of(batch, request, _of_parent(tl.max(grade, axis=1), chosen), step)
        here = request * POOL + level * beam + lane
        real = lane < count
        tl.store(pool.token + here, added, real)
        tl.store(pool.parent + here, tl.where(level == 0, -1, above + parent), real)
        tl.store(pool.depth + here, level + 1, real)
        tl.store(pool.needs + here, level + 1, real)
        tl.store(pool.cost + here, cost, real)
        tl.store(pool.bin + here, bin, real)
        tl.debug_barrier()  # penalties read these back
        third = _of_parent(second, chosen)
        second = _of_parent(last, chosen)
        last = added
        start = cost
        level = level + 1


def grow(pool: Pool, batch: Batch, table: SuccessorTable, penalties: Penalties, span: Span) -> None:
    """Fill an empty pool with the `span.beam` likeliest paths of each length, if so many are."""
    # With two lanes in one warp, Triton 3.6's code picks the wrong tokens.
    lanes = max(triton.next_power_of_2(span.beam), 8)
    _grow[(span.num_reqs,)](
        pool=pool,
        batch=batch,
        table=table,
        penalties=penalties,
        depth=span.depth,
        beam=span.beam,
        BEAM=lanes,
        POOL=POOL,
        num_warps=4,
    )
