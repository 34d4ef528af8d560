"""Turn a request's pool of drafts, and its copied text, into a tree sorted by calibrated chance."""

import numpy as np
from torch import Tensor
from vllm.triton_utils import tl, triton

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool, Tree
from vllm_dflash.spec_decode.kernels.calibration import (
    AGREED,
    ALONE,
    COST_UNIT,
    FORK,
    RIVAL,
    STEPS,
    bin_of,
    length_grade,
)
from vllm_dflash.spec_decode.kernels.copy_match import POSITIONS
from vllm_dflash.spec_decode.policy.plan import Forecast
from vllm_dflash.spec_decode.shapes import NODES, POOL

COST_BITS = tl.constexpr(17)  # enough for the deepest path of the least likely drafts
COSTLIEST = tl.constexpr(1 << COST_BITS.value)
OFF_CHAIN = tl.constexpr(1 << 18)
ABSENT = tl.constexpr(1 << 20)


@triton.jit
def _jump(parent: tl.tensor) -> tl.tensor:
    return tl.where(parent >= 0, tl.gather(parent, tl.maximum(parent, 0), 0), -1)


@triton.jit
def _path_sums(value: tl.tensor, parent: tl.tensor, JUMPS: tl.constexpr) -> tl.tensor:
    """Each node's value plus its ancestors', doubling the distance covered at every turn."""
    for _ in tl.static_range(JUMPS):
        value += tl.where(parent >= 0, tl.gather(value, tl.maximum(parent, 0), 0), 0)
        parent = _jump(parent)
    return value


@triton.jit
def _best_chain(
    chance: tl.tensor, parent: tl.tensor, depth: tl.tensor, node: tl.tensor, JUMPS: tl.constexpr
) -> tl.tensor:
    """Which nodes lie on the path with the most expected tokens; the longest of equals."""
    worth = _path_sums(tl.where(chance > 0, chance + 1e-5, 0.0), parent, JUMPS)
    leaf = tl.argmax(tl.where(chance > 0, worth, -1.0), axis=0)
    climb = tl.sum(tl.where(node == leaf, depth, 0)) - depth
    reached = node * 0 + leaf
    for bit in tl.static_range(JUMPS):
        higher = tl.gather(parent, tl.maximum(reached, 0), 0)
        reached = tl.where((climb >> bit) & 1 == 1, higher, reached)
        parent = _jump(parent)
    return (climb >= 0) & (reached == node)


@triton.jit(do_not_specialize=["drafted", "beam"])
def _arrange(
    out_token: tl.tensor, out_parent: tl.tensor, out_depth: tl.tensor, out_ancestors: tl.tensor,
    out_cost: tl.tensor, out_bin: tl.tensor, out_forecast: tl.tensor, offered: tl.tensor,
    chains: tl.tensor, pool_token: tl.tensor, pool_parent: tl.tensor, pool_bin: tl.tensor,
    drafted: tl.tensor, beam: tl.tensor, bin_costs: tl.tensor, matches: tl.tensor,
    state_rows: tl.tensor, reaches: tl.tensor, computed: tl.tensor, text: tl.tensor,
    text_stride: tl.tensor, temperatures: tl.tensor, width: tl.tensor, copy: tl.tensor,
    tree: tl.tensor, max_len: tl.tensor, vocab: tl.tensor, REACH: tl.constexpr, JUMPS: tl.constexpr,
    SCANNERS: tl.constexpr, SIZE: tl.constexpr, POOL: tl.constexpr, NODES: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    reach = tl.load(reaches + request)
    if reach == 0:
        tl.store(out_forecast + request * NODES + tl.arange(0, NODES), 0)
        return
    state = tl.load(state_rows + request).to(tl.int64)
    context = tl.load(computed + state)
    node = tl.arange(0, SIZE)
    pooled = node < drafted
    token = tl.load(pool_token + request * POOL + node, mask=pooled, other=0)
    parent = tl.load(pool_parent + request * POOL + node, mask=pooled, other=-1)
    bin = tl.load(pool_bin + request * POOL + node, mask=pooled, other=-1)
    depth = node // beam + 1
    needs = depth  # the drafter depth that proposes it

    if matches is not None:
        match = tl.max(tl.load(matches + request * SCANNERS + tl.arange(0, SCANNERS)))
        match = tl.where(tl.load(copy) != 0, match, 0)
        length, source = match // POSITIONS, match % POSITIONS
        sampled = (tl.load(temperatures + request) != 0.0).to(tl.int32)
        tip = -1
        for i in range(tl.where(length > 0, reach, 0)):
            # A copy that runs into the end of the text goes on with its own tokens.
            copied = tl.load(text + state * text_stride + source + i % (context + 1 - source))
            copied = tl.minimum(tl.maximum(copied, 0), vocab - 1)  # a multimodal placeholder
            child = (parent == tip) & (bin >= 0)
            same = child & (token == copied)
            found = tl.max(tl.where(same, node + 1, tl.where(child, 0, -1))) - 1
            kind = tl.where(same, AGREED, RIVAL) + length_grade(length + i)
            bin = tl.where(child, bin_of(sampled, kind, bin % STEPS), bin)
            new = (node == drafted + i) & (found < 0)
            step = tl.minimum(length + i, STEPS - 1)
            bin = tl.where(new, bin_of(sampled, tl.where(found == -1, FORK, ALONE), step), bin)
            token, parent = tl.where(new, copied, token), tl.where(new, tip, parent)
            depth, needs = tl.where(new, i + 1, depth), tl.where(new | same, 0, needs)
            tip = tl.where(found < 0, drafted + i, found)

    exists = (bin >= 0) & (depth <= reach)
    cost = _path_sums(tl.load(bin_costs + bin, mask=exists, other=ABSENT), parent, JUMPS)
    exists = cost < ABSENT
    chance = tl.where(exists, tl.maximum(tl.exp(-cost / COST_UNIT), 1e-30), 0.0)
    on_chain = exists & _best_chain(chance, parent, depth, node, JUMPS)
    usable = exists & (on_chain | (tl.load(tree) != 0))
    # Unusable drafts stay, behind the rest, for calibration to learn from.
    key = tl.where(exists, cost + tl.where(usable, 0, OFF_CHAIN), ABSENT) * SIZE + node
    rank = 1 + tl.sum((key[None, :] < key[:, None]).to(tl.int32), axis=1)

    kept = rank < NODES
    own = tl.where(kept, tl.full((SIZE,), 1, tl.int64) << (rank % NODES).to(tl.int64), 0)
    at = request * NODES + rank
    tl.store(out_token + at, token, mask=kept)
    above = tl.gather(rank, tl.maximum(parent, 0), 0)
    tl.store(out_parent + at, tl.where(parent >= 0, above, 0), mask=kept)
    tl.store(out_depth + at, depth, mask=kept)
    tl.store(out_ancestors + at, _path_sums(own, parent, JUMPS) | 1, mask=kept)
    tl.store(out_cost + at, cost, mask=kept)
    tl.store(out_bin + at, tl.where(exists, bin, -1), mask=kept)
    forecast = (chance * 65534).to(tl.int32) + 1 + (needs << 16) + (on_chain.to(tl.int32) << 24)
    tl.store(out_forecast + at, tl.where(usable, forecast, 0), mask=kept)
    rest = tl.arange(0, NODES)
    tl.store(out_bin + request * NODES + rest, -1, mask=rest > SIZE)
    tl.store(out_forecast + request * NODES + rest, 0, mask=rest > SIZE)

    room = tl.minimum(tl.load(width), tl.load(max_len) - context) - 1
    tl.store(offered + request, tl.minimum(tl.sum(usable.to(tl.int32)), room))
    tl.store(chains + state * REACH + rank - 1, tl.where(usable, token, 0), mask=rank <= REACH)


def arrange(
    tree: Tree,
    chains: Tensor,
    pool: Pool,
    batch: Batch,
    bin_costs: Tensor,
    matches: Tensor | None,
    requests: int,
    depth: int,
    beam: int,
) -> None:
    """Fill `tree` and, for vLLM's own step, `chains`: [state rows, reach]."""
    reach = chains.shape[1]
    _arrange[(requests,)](
        tree.token, tree.parent, tree.depth, tree.ancestors, tree.cost, tree.bin, tree.forecast,
        tree.offered, chains, pool.token, pool.parent, pool.bin, depth * beam, beam, bin_costs,
        matches, batch.row, batch.reach, batch.computed, batch.text, batch.text.stride(0),
        batch.draft_temperature, batch.width, batch.copy, batch.tree, batch.max_len,
        batch.vocab_size, reach, reach.bit_length(), 1 if matches is None else matches.shape[1],
        POOL if beam > 1 else max(32, triton.next_power_of_2(2 * reach)), POOL, NODES,
        num_warps=4 if beam > 1 else 1,
    )  # fmt: skip


def unpack_forecast(packed: np.ndarray) -> Forecast:
    drafts = packed[:, 1:]
    return Forecast((drafts & 0xFFFF) / 65535, (drafts >> 16) & 0xFF, drafts >> 24 > 0)
