"""Raw logits to those that are sampled from: masks, rules, penalties and the temperature.

A node's history is its request's text plus its ancestors, so each row gets what plain decoding
would give it there. One pass over the vocabulary does it all, unless a rule names tokens.
"""

import torch
from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Masks, Pool, Tree
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.sampling.lists import (
    DROPPED,
    SWEEP,
    History,
    Row,
    apply_lists,
    end_thinking,
)
from vllm_dflash.spec_decode.kernels.sampling.penalties import output_counts, penalise
from vllm_dflash.spec_decode.kernels.text import GRAMMAR, LISTS, PENALTIES, has_bit, text_of
from vllm_dflash.spec_decode.nodes import NODES
from vllm_dflash.spec_decode.rules import Lists, Penalties, Rules

BLOCK = 4096
# The logit of a token that a thinking budget forces: vLLM's, and one that 16 bits can hold.
CERTAIN = tl.constexpr(1e9)
CERTAIN_DRAFT = tl.constexpr(1e3)


@triton.jit
def _divisor(batch: Batch, request: tl.tensor) -> tl.tensor:
    temperature = tl.load(batch.temperature + request)
    return tl.where(temperature == 0.0, 1.0, temperature)


@triton.jit
def _finish(
    logits: tl.tensor, tokens: tl.tensor, request: tl.tensor, node: tl.tensor, tree: Tree,
    batch: Batch, penalties: Penalties, NODES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Penalties, then the temperature."""
    if tl.load(batch.steered + request) & PENALTIES != 0:
        inside = tokens < batch.vocab_size
        counts = output_counts(penalties, batch, request, tokens, inside)
        while node > 0:
            counts += (tokens == tl.load(tree.token + request * NODES + node)).to(tl.int32)
            node = tl.load(tree.parent + request * NODES + node)
        logits = penalise(logits, tokens, counts, inside, penalties, batch, request)
    divisor = _divisor(batch, request)
    if divisor != 1.0:
        logits = logits / divisor
    return logits


@skippable
@triton.jit
def _sweep(
    out: tl.tensor, raw: tl.tensor, raw_stride: tl.tensor, requests: tl.tensor, nodes: tl.tensor,
    tree: Tree, batch: Batch, masks: Masks, penalties: Penalties, FINISH: tl.constexpr,
    NODES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + index)
    node = tl.load(nodes + index)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < batch.vocab_size
    logits = tl.load(raw + index * raw_stride + tokens, inside, DROPPED).to(tl.float32)
    steered = tl.load(batch.steered + request)
    line = tl.load(masks.lines + request * NODES + node).to(tl.int64)
    if (steered & GRAMMAR != 0) & (line >= 0):
        logits = tl.where(has_bit(masks.bits + line * masks.words, tokens, inside), logits, DROPPED)
    if FINISH:  # noqa: SIM102 - settled at compile time, unlike the next
        if steered & LISTS == 0:
            logits = _finish(logits, tokens, request, node, tree, batch, penalties, NODES)
    tl.store(out + index * batch.vocab_size + tokens, logits, inside)


@skippable
@triton.jit
def _follow_lists(
    out: tl.tensor, requests: tl.tensor, nodes: tl.tensor, tree: Tree, batch: Batch, rules: Rules,
    NODES: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + index)
    node = tl.load(nodes + index)
    if tl.load(batch.steered + request) & LISTS == 0:
        return
    text, known = text_of(batch, request)
    known += tl.load(batch.num_fixed + request)
    depth = tl.load(tree.depth + request * NODES + node, node > 0, 0)
    path = History(text, known, known + depth, request * NODES, node)
    req_idx = tl.load(batch.idx_mapping + request).to(tl.int64)
    row = Row(out + index * batch.vocab_size, batch.vocab_size, req_idx)
    apply_lists(row, path, tree, rules.lists, None)
    for first in range(0, batch.vocab_size, SWEEP):
        tokens = first + tl.arange(0, SWEEP)
        logits = tl.load(row.logits + tokens, tokens < batch.vocab_size, DROPPED)
        logits = _finish(logits, tokens, request, node, tree, batch, rules.penalties, NODES)
        tl.debug_barrier()
        tl.store(row.logits + tokens, logits, tokens < batch.vocab_size)
    tl.debug_barrier()
    certain = tl.full((), CERTAIN, tl.float32) / _divisor(batch, request)
    end_thinking(row, path, tree, rules.lists, None, certain)


def steer(
    raw: Tensor,
    request: Tensor,
    node: Tensor,
    tree: Tree,
    batch: Batch,
    masks: Masks,
    rules: Rules,
    *,
    masks_only: bool = False,
) -> Tensor:
    """The target's logits at these nodes, in float32 and ready for min-p, top-k and top-p."""
    out = raw.new_empty(len(raw), batch.vocab_size, dtype=torch.float32)
    block = min(BLOCK, triton.next_power_of_2(batch.vocab_size))
    _sweep[(len(raw), triton.cdiv(batch.vocab_size, block))](
        out=out,
        raw=raw,
        raw_stride=raw.stride(0),
        requests=request,
        nodes=node,
        tree=tree,
        batch=batch,
        masks=masks,
        penalties=rules.penalties,
        FINISH=not masks_only,
        NODES=NODES,
        BLOCK=block,
        num_warps=8,
    )
    if not masks_only:
        _follow_lists[(len(raw),)](
            out=out,
            requests=request,
            nodes=node,
            tree=tree,
            batch=batch,
            rules=rules,
            NODES=NODES,
            num_warps=8,
        )
    return out


@skippable
@triton.jit(do_not_specialize=["first_request", "per_request", "level", "level_step"])
def _steer_drafts(
    logits: tl.tensor, stride: tl.tensor, size: tl.tensor, to_draft: tl.tensor, pool: Pool,
    batch: Batch, lists: Lists, first_request: tl.tensor, per_request: tl.tensor,
    level: tl.tensor, level_step: tl.tensor,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    request = first_request + index // per_request
    if (tl.load(batch.steered + request) & LISTS == 0) | (
        tl.load(batch.max_draft_len + request) == 0
    ):
        return
    text, known = text_of(batch, request)
    known += 1
    path = History(
        text, known, known + level + index % per_request * level_step, request, known * 0
    )
    req_idx = tl.load(batch.idx_mapping + request).to(tl.int64)
    row = Row(logits + index.to(tl.int64) * stride, size, req_idx)
    apply_lists(row, path, pool, lists, to_draft)  # the path has no node, so it reads none
    end_thinking(row, path, pool, lists, to_draft, CERTAIN_DRAFT)


def steer_drafts(
    logits: Tensor,
    to_draft: Tensor | None,
    pool: Pool,
    batch: Batch,
    lists: Lists,
    level: int | None,
    first_request: int = 0,
) -> None:
    """Apply the rules that name tokens to draft logits, laid out as for `shortlist`, in place.

    The drafts above a level are not chosen yet, so only the text itself can begin a bad word.
    """
    _, per_request, size = logits.shape
    flat = logits.flatten(0, 1)
    _steer_drafts[(len(flat),)](
        logits=flat,
        stride=flat.stride(0),
        size=size,
        to_draft=to_draft,
        pool=pool,
        batch=batch,
        lists=lists,
        first_request=first_request,
        per_request=per_request,
        level=level or 0,
        level_step=int(level is None),
        num_warps=8,
    )
