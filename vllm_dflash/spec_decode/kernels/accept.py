"""Acceptance by matching.

The target is sampled at every node, with noise that depends only on the request's seed and the
position. A draft is accepted if it is the token sampled at its parent. The output is therefore
what plain decoding would sample, however the drafts were made or chosen.
"""

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.states import RequestState

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Tree, Verdict
from vllm_dflash.spec_decode.shapes import NODES


@triton.jit
def _accept(
    packed: tl.tensor, packed_stride: tl.tensor, num_sampled: tl.tensor, paths: tl.tensor,
    picks: tl.tensor, pick_start: tl.tensor, tokens: tl.tensor, parents: tl.tensor,
    depths: tl.tensor, ancestors: tl.tensor, offered: tl.tensor, requests: tl.tensor,
    state_rows: tl.tensor, fixeds: tl.tensor, reaches: tl.tensor, emitting: tl.tensor,
    computed: tl.tensor, text: tl.tensor, text_stride: tl.tensor, total_len: tl.tensor,
    last_sampled: tl.tensor, TALLIES: tl.constexpr, NODES: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    if request >= tl.load(requests):
        return
    node = tl.arange(0, NODES)
    at = request * NODES + node
    picks += tl.load(pick_start + request)
    drafts = tl.load(pick_start + request + 1) - tl.load(pick_start + request) - 1
    draft = (node > 0) & (node <= drafts)
    wanted = tl.load(picks + tl.load(parents + at, mask=draft, other=0))
    right = (node == 0) | (draft & (tl.load(tokens + at) == wanted))
    own = tl.full((NODES,), 1, tl.int64) << node.to(tl.int64)
    lineage = tl.load(ancestors + at, mask=draft, other=1)
    reached = right & ((lineage & ~tl.sum(tl.where(right, own, 0))) == 0)
    leaf = tl.max(tl.where(reached, node, 0))
    on_path = (tl.sum(tl.where(node == leaf, lineage, 0)) & own) != 0
    accepted = tl.sum(on_path.to(tl.int32)) - 1

    emits = tl.load(emitting + request)
    depth = tl.load(depths + at, mask=draft, other=0)
    pick = tl.load(picks + node, mask=on_path, other=0)
    sampled = (accepted + 1) * emits
    packed += request * packed_stride
    tl.store(packed, sampled)
    tl.store(packed + 1, drafts)
    tl.store(packed + 2, tl.where(tl.load(reaches + request) > 0, tl.load(offered + request), 0))
    tl.store(packed + TALLIES + depth, pick, mask=on_path)
    tl.store(num_sampled + request, sampled)
    tl.store(paths + request * NODES + depth, node, mask=on_path)

    state = tl.load(state_rows + request).to(tl.int64)
    known = tl.load(computed + state) + tl.load(fixeds + request)
    tl.debug_barrier()  # every thread has read what one of them now writes
    tl.store(computed + state, known + accepted)
    if emits != 0:
        tl.store(text + state * text_stride + known + depth, pick, mask=on_path)
        tl.store(total_len + state, known + sampled)
        tl.store(last_sampled + state, tl.load(picks + leaf))


def accept(
    verdict: Verdict,
    picks: Tensor,
    pick_start: Tensor,
    tree: Tree,
    batch: Batch,
    states: RequestState,
) -> None:
    """Follow each tree as far as it matches `picks`, and commit that path to vLLM's state."""
    _accept[(min(len(picks), batch.max_requests),)](
        verdict.packed, verdict.packed.stride(0), verdict.num_sampled, verdict.path, picks,
        pick_start, tree.token, tree.parent, tree.depth, tree.ancestors, tree.offered,
        batch.requests, batch.row, batch.fixed, batch.reach, batch.emits, batch.computed,
        batch.text, batch.text.stride(0), states.total_len.gpu, states.last_sampled_tokens,
        Verdict.TALLIES, NODES, num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["picks", "inputs", "starts"])
def _match_chains(
    sampled: tl.tensor,
    num_sampled: tl.tensor,
    picks: tl.tensor,
    inputs: tl.tensor,
    starts: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    request, depth = tl.program_id(0), tl.arange(0, WIDTH)
    start = tl.load(starts + request)
    drafts = tl.load(starts + request + 1) - start - 1
    pick = tl.load(picks + start + depth, mask=depth <= drafts, other=0)
    draft = tl.load(inputs + start + 1 + depth, mask=depth < drafts, other=-1)
    tl.store(sampled + request * width + depth, pick, mask=depth < width)
    tl.store(num_sampled + request, 1 + tl.min(tl.where(pick != draft, depth, WIDTH)))


def match_chains(
    picks: Tensor, inputs: Tensor, starts: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """The same rule for vLLM's own step: sampled tokens [requests, width], and their counts."""
    sampled = picks.new_empty(len(starts) - 1, width)
    num_sampled = picks.new_empty(len(sampled), dtype=torch.int32)
    _match_chains[(len(sampled),)](
        sampled, num_sampled, picks, inputs, starts, width, triton.next_power_of_2(width),
        num_warps=1,
    )  # fmt: skip
    return sampled, num_sampled
