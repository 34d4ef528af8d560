"""DFlash2, LiLiCorr and DSpine: DFlash's block, with a selector that links its positions.

The selector scores each position's few likeliest tokens again, knowing the token before. Its
authors follow the best choice to one chain; a beam search over the same scores gives a tree.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_dflash.spec_decode.buffers import Pool, Verdict
from vllm_dflash.spec_decode.kernels.drafting.candidates import Candidates, shortlist
from vllm_dflash.spec_decode.kernels.drafting.draft_rows import context_rows
from vllm_dflash.spec_decode.kernels.drafting.expand import Guide
from vllm_dflash.spec_decode.kernels.drafting.top_k import TopK, keep_top_k
from vllm_dflash.spec_decode.kernels.drafting.transitions import Edges, Markov
from vllm_dflash.spec_decode.nodes import Span
from vllm_dflash.spec_decode.proposers.base import DraftModel
from vllm_dflash.spec_decode.proposers.dflash import BlockLayout, DFlashProposer

Transitions = Sequence[Markov | Edges]  # by level


class BlockSize:
    """The rows that each request has in the running pass, for layers that mix neighbouring rows.

    A compiled model would keep the first number that it saw, so it reads the tensor.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = 1
        self.tensor = torch.ones(1, dtype=torch.int64, device=device)

    def set(self, value: int) -> None:
        self.value = value
        self.tensor.fill_(value)


class Selector(NamedTuple):
    block_size: BlockSize  # which the drafter's layers read
    top_k: int  # candidates at each position
    scale: float = 1.0  # on their logits, before the cap
    soft_cap: float | None = None


class DFlash2Proposer(DFlashProposer):
    def __init__(self, drafter: DraftModel, layout: BlockLayout, selector: Selector) -> None:
        super().__init__(drafter, layout)
        self.selector = selector

    def draft(self, pool: Pool, span: Span, guide: Guide) -> None:
        if not span.depth:
            return
        self.selector.block_size.set(self.layout.size(span.depth))
        top, transitions = self.select(pool, span)
        for level, transition in enumerate(transitions):
            self.expand(
                pool, top.listed.row(level), guide, level, span.beam, transition, noised=False
            )

    def select(self, pool: Pool, span: Span) -> tuple[TopK, Transitions]:
        """Run the block. DFlash2's selector is a Markov bias that the hidden state gates."""
        hidden = self.by_level(self.forward(span), span)
        top = self.top_k(pool, hidden)
        head = self.model.model.candidate_selector
        markov = Markov(head.predecessor_codebook, True, head.successor_codebook)
        return top, [
            markov._replace(gate=each) for each in head.hidden_projection(hidden).unbind(1)
        ]

    def shortlist(self, logits: Tensor, first_request: int, level: int | None) -> Candidates:
        """As in training, sampling noise has no say in which tokens are candidates."""
        return shortlist(logits, None, self.batch, noised=False, first_request=first_request)

    def top_k(self, pool: Pool, hidden: Tensor) -> TopK:
        selector = self.selector
        listed = self.candidates(pool, hidden.flatten(0, 1), len(hidden))
        return keep_top_k(listed, self.batch, selector.top_k, selector.scale, selector.soft_cap)


def _by_edges(top: TopK, scores: Tensor) -> tuple[TopK, Transitions]:
    """`scores` is [requests, depth, previous candidate, candidate]."""
    return top, [Edges(scores.contiguous(), top.ids, top.ranks)] * scores.shape[1]


class DSpineProposer(DFlash2Proposer):
    def select(self, pool: Pool, span: Span) -> tuple[TopK, Transitions]:
        """Its selector redoes the last layer's message from each candidate to the next row."""
        hidden, before_message = (self.by_level(states, span) for states in self.forward(span))
        top = self.top_k(pool, hidden)
        anchors = self.anchors(span.num_reqs).long()
        return _by_edges(
            top, self.model.compute_transition_scores(top.ids, before_message, anchors)
        )


class LiLiCorrProposer(DFlash2Proposer):
    def __init__(
        self,
        drafter: DraftModel,
        layout: BlockLayout,
        selector: Selector,
        embed: Callable[[Tensor], Tensor],
    ) -> None:
        """`embed` is the target's embedding."""
        super().__init__(drafter, layout, selector)
        self.embed = embed
        device = drafter.batch.device
        self.lasts = torch.zeros(drafter.max_num_tokens, dtype=torch.int64, device=device)
        # By `req_idx`: the state of its last committed token. The spare line takes all others.
        self.context = torch.zeros(
            drafter.batch.max_num_reqs + 1, drafter.hidden_size, dtype=drafter.dtype, device=device
        )

    def shortlist(self, logits: Tensor, first_request: int, level: int | None) -> Candidates:
        return super().shortlist(logits.log_softmax(-1, dtype=torch.float32), first_request, level)

    def select(self, pool: Pool, span: Span) -> tuple[TopK, Transitions]:
        """Its selector is a small transformer over all the candidates of a block."""
        hidden = self.by_level(self.forward(span), span)
        top = self.top_k(pool, hidden)
        context = self.context.index_select(0, self.batch.idx_mapping[: span.num_reqs])
        # Calling the module would run vLLM's compiled form, which keeps its first depth.
        scores = self.model.model.lilicorr.forward(
            token_embeddings=self.embed(top.ids),
            candidate_log_probs=top.logits,
            pass_hidden=hidden,
            anchor_hidden=self.model.model.hidden_norm(context),
            anchor_valid=context.new_ones(span.num_reqs),
        )
        return _by_edges(top, scores)

    def learn(self, aux_hidden_states: Tensor, query_start_loc: Tensor, verdict: Verdict) -> None:
        num_tokens = len(aux_hidden_states)
        context_rows(self.rows, query_start_loc, num_tokens, self.batch, verdict, self.lasts)
        self.context.index_copy_(0, self.lasts[:num_tokens], self.store_context(aux_hidden_states))
