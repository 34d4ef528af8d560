"""Online calibration: how often each sort of draft was right, given that its parent was.

A draft's bin is `(sampled * KINDS + kind) * STEPS + step`. The step is the drafter's log-odds or,
for copied tokens that the drafter lacks, the length of the match. Counts are integers, so every
tensor-parallel rank holds the same table.
"""

import torch
from vllm.triton_utils import tl, triton

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Tree, Verdict
from vllm_dflash.spec_decode.shapes import NODES

STEPS, KINDS = tl.constexpr(32), tl.constexpr(16)
BINS = 2 * KINDS.value * STEPS.value
ODDS_STEP = tl.constexpr(0.375)
GRADES = tl.constexpr(4)  # of the confidence head's opinion, or of a match's length
# The first GRADES kinds are drafts that copying has no opinion on.
AGREED = tl.constexpr(4)  # copying proposes the same token
RIVAL = tl.constexpr(8)  # copying proposes another
FORK = tl.constexpr(12)  # copied, where the drafter proposes only others
ALONE = tl.constexpr(13)  # copied, past the drafter's proposals

COST_UNIT = tl.constexpr(256.0)  # per nat
PRIOR_WEIGHT = tl.constexpr(6.0)
MEMORY = tl.constexpr(256)  # counts are halved past this, so that old traffic fades


@triton.jit
def bin_of(sampled: tl.tensor, kind: tl.tensor, step: tl.tensor) -> tl.tensor:
    return (sampled * KINDS + kind) * STEPS + step


@triton.jit
def odds_step(probability: tl.tensor) -> tl.tensor:
    odds = tl.log(tl.maximum(probability, 1e-6) / tl.maximum(1.0 - probability, 1e-6))
    return tl.minimum(tl.maximum(odds / ODDS_STEP + STEPS / 2, 0.0), STEPS - 1.0).to(tl.int32)


@triton.jit
def length_grade(length: tl.tensor) -> tl.tensor:
    return (length > 2).to(tl.int32) + (length > 4).to(tl.int32) + (length > 8).to(tl.int32)


def priors() -> torch.Tensor:
    """Where each bin starts: the drafter's own word, and more trust in longer matches."""
    step = torch.arange(STEPS.value)
    drafted = torch.sigmoid((step + 0.5 - STEPS.value / 2) * ODDS_STEP.value)
    length = torch.tensor([1.5, 3.5, 6.5, 14.0])[:, None]
    copied = length / (length + 4)
    table = drafted.repeat(KINDS.value, 1)
    table[AGREED.value : RIVAL.value] = 1 - (1 - drafted) * (1 - copied)
    table[RIVAL.value : FORK.value] = drafted * (1 - copied)
    table[ALONE.value] = step / (step + 4)
    table[FORK.value] = table[ALONE.value] / 3
    return table.flatten().repeat(2)


@triton.jit
def _count(
    tries: tl.tensor, hits: tl.tensor, tokens: tl.tensor, depths: tl.tensor, ancestors: tl.tensor,
    bins: tl.tensor, requests: tl.tensor, state_rows: tl.tensor, reaches: tl.tensor,
    computed: tl.tensor, text: tl.tensor, text_stride: tl.tensor, num_sampled: tl.tensor,
    NODES: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    if request >= tl.load(requests):
        return
    if tl.load(reaches + request) == 0:
        return
    node = tl.arange(0, NODES)
    at = request * NODES + node
    state, sampled = tl.load(state_rows + request).to(tl.int64), tl.load(num_sampled + request)
    bin, depth = tl.load(bins + at), tl.load(depths + at)
    # The output settles every child of an accepted node, verified or not; the rest stay unknown.
    known = (node > 0) & (bin >= 0) & (depth <= sampled)
    root = text + state * text_stride + tl.load(computed + state) - sampled
    right = known & (tl.load(tokens + at) == tl.load(root + depth, mask=known, other=-1))
    own = tl.full((NODES,), 1, tl.int64) << node.to(tl.int64)
    rights = tl.sum(tl.where(right | (node == 0), own, 0))
    tried = known & ((tl.load(ancestors + at) & ~(rights | own)) == 0)
    tl.atomic_add(tries + bin, 1, mask=tried, sem="relaxed")
    tl.atomic_add(hits + bin, 1, mask=tried & right, sem="relaxed")


@triton.jit
def _refresh(
    costs: tl.tensor, tries: tl.tensor, hits: tl.tensor, priors: tl.tensor, BINS: tl.constexpr
) -> None:
    at = tl.arange(0, BINS)
    tried, hit = tl.load(tries + at), tl.load(hits + at)
    chance = (hit + PRIOR_WEIGHT * tl.load(priors + at)) / (tried + PRIOR_WEIGHT)
    # At least 1, so that a child always ranks after its parent.
    tl.store(costs + at, 1 + (-tl.log(tl.maximum(chance, 1e-4)) * COST_UNIT).to(tl.int32))
    full = tried > MEMORY
    tl.store(tries + at, tried // 2, mask=full)
    tl.store(hits + at, hit // 2, mask=full)


class Calibration:
    def __init__(self, device: torch.device) -> None:
        self.priors = priors().to(device, torch.float32)
        self.tries, self.hits, self.costs = torch.zeros(3, BINS, dtype=torch.int32, device=device)

    def refresh(self) -> None:
        """Bring `costs` up to date: minus the log of each bin's chance."""
        _refresh[(1,)](self.costs, self.tries, self.hits, self.priors, BINS)

    def count(self, batch: Batch, tree: Tree, verdict: Verdict, requests: int) -> None:
        """Learn from a step whose tokens are committed."""
        _count[(requests,)](
            self.tries, self.hits, tree.token, tree.depth, tree.ancestors, tree.bin,
            batch.requests, batch.row, batch.reach, batch.computed, batch.text,
            batch.text.stride(0), verdict.num_sampled, NODES, num_warps=1,
        )  # fmt: skip
