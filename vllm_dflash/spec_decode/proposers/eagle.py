"""EAGLE, EAGLE-3 and MTP: one pass per depth, each fed the hidden state of the pass before."""

import torch
from torch import Tensor

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool, Rows, Verdict
from vllm_dflash.spec_decode.kernels.drafting.draft_rows import context_rows, level_rows
from vllm_dflash.spec_decode.kernels.drafting.expand import Guide
from vllm_dflash.spec_decode.nodes import Span
from vllm_dflash.spec_decode.proposers.base import DraftModel, Proposer

COMMITTED_ROWS = 4  # a request's usual number in one step


class MropePositions:
    """The target's M-RoPE positions, for a drafter that was trained on them."""

    def __init__(self, of_target: Tensor, max_num_reqs: int, max_num_tokens: int) -> None:
        self.of_target = of_target  # [axes, rows of its latest pass]
        # With a spare column no slice is contiguous, so one compiled graph serves them all.
        self.positions = of_target.new_zeros(len(of_target), max_num_tokens + 1)
        # How far each request's text runs ahead of its token count, by `req_idx`.
        self.offsets = of_target.new_zeros(max_num_reqs + 1)

    def committed(self, rows: Rows, lasts: Tensor) -> Tensor:
        """Of the rows that `context_rows` laid out."""
        positions = self.positions[:, : len(lasts)]
        positions.copy_(self.of_target.index_select(1, rows.source[: len(lasts)]))
        self.offsets.index_copy_(0, lasts, positions.amax(0) - rows.positions[: len(lasts)])
        return positions

    def drafted(self, rows: Rows, batch: Batch, num_tokens: int, level: int) -> Tensor:
        """Of the rows that `level_rows` laid out. Text has one position on all axes."""
        positions = self.positions[:, :num_tokens]
        if level > 0:
            return positions.add_(1)
        offsets = self.offsets[batch.idx_mapping[rows.request[:num_tokens]]]
        # Padding stands at 0, and an offset is usually negative.
        return positions.copy_((rows.positions[:num_tokens] + offsets).clamp_min(0))


class EagleProposer(Proposer):
    def __init__(
        self, drafter: DraftModel, taps: bool, follows_mrope: bool, last_rows_only: bool = False
    ) -> None:
        """With `taps`, the target's hidden states are those of several layers side by side.

        One layer's K/V comes before its attention, so of the committed rows only each request's
        last needs to attend. `last_rows_only` hides the cache from the others.
        """
        super().__init__(drafter)
        batch = drafter.batch
        self.taps = taps
        self.lone_rows = torch.zeros_like(self.rows.seq_lens) if last_rows_only else None
        self.mrope = None
        if follows_mrope and (of_target := drafter.target_mrope_positions) is not None:
            self.mrope = MropePositions(of_target, batch.max_num_reqs, drafter.max_num_tokens)
        self.lasts = torch.zeros(drafter.max_num_tokens, dtype=torch.int64, device=batch.device)
        # The outputs at each request's last committed token. The spare line takes all others.
        self.for_head, self.for_next = torch.zeros(
            2, batch.max_num_reqs + 1, drafter.hidden_size, dtype=drafter.dtype, device=batch.device
        )

    def forward(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The states for the output head and for the next pass."""
        out = self.model(
            input_ids=self.rows.input_ids[: len(hidden)],
            positions=positions,
            hidden_states=hidden,
            inputs_embeds=None,
        )
        return out if isinstance(out, tuple) else (out, out)

    def draft(self, pool: Pool, span: Span, guide: Guide) -> None:
        if not span.depth:
            return
        rows = self.rows
        batch = self.batch
        num_reqs = span.num_reqs
        beam = span.beam
        for_head = self.for_head.index_select(0, batch.idx_mapping[:num_reqs])
        for_next = self.for_next
        for level in range(span.depth):
            if level > 0:
                level_rows(rows, batch, num_reqs, pool, level - 1, beam)
                hidden = for_next.index_select(0, rows.source[: num_reqs * beam])
                positions = rows.positions[: len(hidden)]
                if self.mrope:
                    positions = self.mrope.drafted(rows, batch, len(hidden), level - 1)
                with self.attending(rows.query_start_loc, num_reqs, len(hidden), beam):
                    for_head, for_next = self.forward(hidden, positions)
            candidates = self.candidates(pool, for_head, num_reqs, level)
            self.expand(pool, candidates, guide, level, beam)

    def learn(self, aux_hidden_states: Tensor, query_start_loc: Tensor, verdict: Verdict) -> None:
        num_tokens = len(aux_hidden_states)
        hidden = aux_hidden_states.to(self.drafter.dtype)
        outputs = self.lasts, self.lone_rows
        context_rows(self.rows, query_start_loc, num_tokens, self.batch, verdict, *outputs)
        if self.taps:
            hidden = self.model.combine_hidden_states(hidden)
        hidden = hidden.index_select(0, self.rows.source[:num_tokens])
        positions = self.rows.positions[:num_tokens]
        if self.mrope:
            positions = self.mrope.committed(self.rows, self.lasts[:num_tokens])
        num_reqs = min(num_tokens, self.batch.max_num_reqs)
        with self.attending(query_start_loc, num_reqs, num_tokens, COMMITTED_ROWS, self.lone_rows):
            for_head, for_next = self.forward(hidden, positions)
        self.for_head.index_copy_(0, self.lasts[:num_tokens], for_head)
        self.for_next.index_copy_(0, self.lasts[:num_tokens], for_next)
