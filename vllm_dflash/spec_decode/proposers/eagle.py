"""EAGLE, EAGLE-3 and MTP: one pass per depth, each fed the hidden state of the pass before."""

from typing import Any

import torch
from torch import Tensor

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool, Verdict
from vllm_dflash.spec_decode.kernels.draft_rows import context_rows, level_rows
from vllm_dflash.spec_decode.kernels.expand import expand
from vllm_dflash.spec_decode.proposers.base import Cache, Proposer

INGEST_ROWS = 4  # a request's usual number of committed tokens


class EagleProposer(Proposer):
    def __init__(
        self, model: Any, cache: Cache, batch: Batch, max_tokens: int, like: Tensor, taps: bool
    ) -> None:
        """`like` is a hidden state. With `taps`, the features are several layers side by side."""
        super().__init__(model, cache, batch, max_tokens)
        self.taps = taps
        self.lasts = torch.zeros(max_tokens, dtype=torch.int64, device=batch.device)
        # The outputs at each request's last committed token. The spare row takes all others.
        self.for_head, self.for_next = like.new_zeros(2, batch.max_requests + 1, len(like))

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The states for the output head and for the next pass."""
        out = self.model(
            input_ids=self.rows.input_ids[: len(hidden)],
            positions=self.rows.positions[: len(hidden)],
            hidden_states=hidden,
            inputs_embeds=None,
        )
        return out if isinstance(out, tuple) else (out, out)

    def draft(self, pool: Pool, requests: int, depth: int, beam: int) -> None:
        rows, batch, tokens = self.rows, self.batch, requests * beam
        for_head, for_next = self.for_head.index_select(0, batch.row[:requests]), self.for_next
        for level in range(depth):
            if level > 0:
                level_rows(rows, batch, requests, pool, level - 1, beam)
                hidden = for_next.index_select(0, rows.source[:tokens])
                with self.attending(rows.query_start, requests, tokens, beam):
                    for_head, for_next = self.forward(hidden)
            candidates = self.candidates(for_head, requests, level)
            expand(pool, batch, candidates, self.to_target, level, beam)

    def ingest(self, features: Tensor, query_start: Tensor, verdict: Verdict) -> None:
        tokens = len(features)
        context_rows(self.rows, query_start, tokens, self.batch, verdict, self.lasts)
        if self.taps:
            features = self.model.combine_hidden_states(features)
        hidden = features.index_select(0, self.rows.source[:tokens])
        requests = min(tokens, self.batch.max_requests)
        with self.attending(query_start, requests, tokens, INGEST_ROWS):
            for_head, for_next = self.forward(hidden)
        self.for_head.index_copy_(0, self.lasts[:tokens], for_head)
        self.for_next.index_copy_(0, self.lasts[:tokens], for_next)
