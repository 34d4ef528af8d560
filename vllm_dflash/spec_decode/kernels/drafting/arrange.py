"""Turn a request's pool of drafts into a tree sorted by calibrated chance."""

import numpy as np
from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool, Tree
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.drafting.calibration import COST_UNIT
from vllm_dflash.spec_decode.kernels.text import text_of
from vllm_dflash.spec_decode.nodes import NODES, POOL, Span
from vllm_dflash.spec_decode.policy.plan import Forecast

COST_BITS = tl.constexpr(17)  # enough for the deepest path of the least likely drafts
COSTLIEST = tl.constexpr(1 << COST_BITS.value)
OFF_CHAIN = tl.constexpr(1 << 18)
ABSENT = tl.constexpr(1 << 20)


@triton.jit
def _jump(parent: tl.tensor) -> tl.tensor:
    return tl.where(parent >= 0, tl.gather(parent, tl.maximum(parent, 0), 0), -1)


@triton.jit
def _path_sums(value: tl.tensor, parent: tl.tensor, JUMPS: tl.constexpr) -> tl.tensor:
    """Each node's value plus its ancestors', doubling the distance covered each time."""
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


@skippable
@triton.jit
def _arrange(
    tree: Tree, pool: Pool, batch: Batch, bin_costs: tl.tensor, JUMPS: tl.constexpr,
    SIZE: tl.constexpr, POOL: tl.constexpr, NODES: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    max_draft_len = tl.load(batch.max_draft_len + request)
    if max_draft_len == 0:
        tl.store(tree.forecast + request * NODES + tl.arange(0, NODES), 0)
        return
    node = tl.arange(0, SIZE)
    pooled = request * POOL + node
    bin = tl.load(pool.bin + pooled)
    token = tl.load(pool.token + pooled, mask=bin >= 0, other=0)
    parent = tl.load(pool.parent + pooled, mask=bin >= 0, other=-1)
    depth = tl.load(pool.depth + pooled)
    needs = tl.load(pool.needs + pooled)
    tl.debug_barrier()
    tl.store(pool.bin + pooled, -1)

    exists = (bin >= 0) & (depth <= max_draft_len)
    cost = _path_sums(tl.load(bin_costs + bin, mask=exists, other=ABSENT), parent, JUMPS)
    exists = cost < ABSENT
    chance = tl.where(exists, tl.maximum(tl.exp(-cost / COST_UNIT), 1e-30), 0.0)
    on_chain = exists & _best_chain(chance, parent, depth, node, JUMPS)
    usable = exists & (on_chain | (tl.load(batch.tree) != 0))
    # Unusable drafts stay, behind the rest, for calibration to learn from.
    key = tl.where(exists, cost + tl.where(usable, 0, OFF_CHAIN), ABSENT) * SIZE + node
    rank = 1 + tl.sum((key[None, :] < key[:, None]).to(tl.int32), axis=1)

    kept = rank < NODES
    own = tl.where(kept, tl.full((SIZE,), 1, tl.int64) << (rank % NODES).to(tl.int64), 0)
    at = request * NODES + rank
    tl.store(tree.token + at, token, mask=kept)
    above = tl.gather(rank, tl.maximum(parent, 0), 0)
    tl.store(tree.parent + at, tl.where(parent >= 0, above, 0), mask=kept)
    tl.store(tree.depth + at, depth, mask=kept)
    tl.store(tree.ancestors + at, _path_sums(own, parent, JUMPS) | 1, mask=kept)
    tl.store(tree.cost + at, cost, mask=kept)
    tl.store(tree.bin + at, tl.where(exists, bin, -1), mask=kept)
    tl.store(tree.source + at, node, mask=kept)
    forecast = (chance * 65534).to(tl.int32) + 1 + (needs << 16) + (on_chain.to(tl.int32) << 24)
    tl.store(tree.forecast + at, tl.where(usable, forecast, 0), mask=kept)
    rest = tl.arange(0, NODES)
    tl.store(tree.bin + request * NODES + rest, -1, mask=rest > SIZE)
    tl.store(tree.forecast + request * NODES + rest, 0, mask=rest > SIZE)

    _, context = text_of(batch, request)
    room = tl.minimum(tl.load(batch.width), tl.load(batch.max_model_len) - context) - 1
    tl.store(tree.num_offered + request, tl.minimum(tl.sum(usable.to(tl.int32)), room))


def arrange(tree: Tree, pool: Pool, batch: Batch, bin_costs: Tensor, span: Span) -> None:
    """Fill `tree`, and empty `pool`."""
    _arrange[(span.num_reqs,)](
        tree=tree,
        pool=pool,
        batch=batch,
        bin_costs=bin_costs,
        JUMPS=span.max_draft_len.bit_length(),
        SIZE=span.size,
        POOL=POOL,
        NODES=NODES,
        num_warps=span.warps,
    )


def unpack_forecast(packed: np.ndarray) -> Forecast:
    drafts = packed[:, 1:]
    return Forecast((drafts & 0xFFFF) / 65535, (drafts >> 16) & 0xFF, drafts >> 24 > 0)
