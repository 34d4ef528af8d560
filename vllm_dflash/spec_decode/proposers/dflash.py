"""DFlash: one pass over the last token and a block of masks proposes every depth at once."""

from typing import Any

from torch import Tensor

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool, Verdict
from vllm_dflash.spec_decode.kernels.candidates import Candidates
from vllm_dflash.spec_decode.kernels.draft_rows import block_rows, context_rows
from vllm_dflash.spec_decode.kernels.expand import Markov, expand
from vllm_dflash.spec_decode.proposers.base import Cache, Proposer


class DFlashProposer(Proposer):
    def __init__(
        self,
        model: Any,
        cache: Cache,
        batch: Batch,
        max_tokens: int,
        mask_token: int,
        anchor_drafts: bool,
    ) -> None:
        super().__init__(model, cache, batch, max_tokens)
        self.mask_token = mask_token
        self.silent = 0 if anchor_drafts else 1  # leading rows that propose nothing

    def draft(self, pool: Pool, requests: int, depth: int, beam: int) -> None:
        rows, queries = self.rows, depth + self.silent
        tokens = requests * queries
        block_rows(rows, self.batch, requests, queries, self.mask_token)
        with self.attending(rows.query_start, requests, tokens, queries):
            hidden = self.model(
                input_ids=rows.input_ids[:tokens],
                positions=rows.positions[:tokens],
                inputs_embeds=None,
            )
        hidden = hidden.unflatten(0, (requests, queries))[:, self.silent :].contiguous()
        self.walk(pool, hidden, self.candidates(hidden.flatten(0, 1), requests), beam)

    def walk(self, pool: Pool, hidden: Tensor, candidates: Candidates, beam: int) -> None:
        for level in range(hidden.shape[1]):
            self.step(pool, candidates, level, beam)

    def step(
        self,
        pool: Pool,
        candidates: Candidates,
        level: int,
        beam: int,
        markov: Markov | None = None,
    ) -> None:
        here = Candidates(*(part[:, level : level + 1] for part in candidates))
        expand(pool, self.batch, here, self.to_target, level, beam, markov)

    def ingest(self, features: Tensor, query_start: Tensor, verdict: Verdict) -> None:
        rows, tokens = self.rows, len(features)
        context_rows(rows, query_start, tokens, self.batch, verdict)
        states = self.model.combine_hidden_states(features).index_select(0, rows.source[:tokens])
        slots = self.cache.slots(rows, tokens)
        by_layer = [slots.get(name) for name in self.model.get_draft_kv_cache_layer_names()]
        self.model.precompute_and_store_context_kv(states, rows.positions[:tokens], by_layer)
