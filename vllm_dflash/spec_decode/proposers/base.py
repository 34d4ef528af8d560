"""The interface of every source of drafts, and what those that run a model have in common."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool, Rows, Verdict
from vllm_dflash.spec_decode.chunks import chunk_rows, even_chunks
from vllm_dflash.spec_decode.kernels.attention.tiles import Pass
from vllm_dflash.spec_decode.kernels.drafting.candidates import Candidates, shortlist
from vllm_dflash.spec_decode.kernels.drafting.expand import Guide, Vocabulary, expand
from vllm_dflash.spec_decode.kernels.drafting.transitions import Edges, Markov
from vllm_dflash.spec_decode.kernels.sampling.steer import steer_drafts
from vllm_dflash.spec_decode.nodes import Span
from vllm_dflash.spec_decode.rules import Rules


class DraftSource(Protocol):
    """`draft` and `learn` only launch device work on fixed buffers, so both can be captured."""

    def draft(self, pool: Pool, span: Span, guide: Guide) -> None:
        """Add drafts to those of the sources before it."""

    def learn(self, aux_hidden_states: Tensor, query_start_loc: Tensor, verdict: Verdict) -> None:
        """Catch up with a committed step, given the target's hidden states for its rows."""

    def weights_changed(self) -> None:
        """Renew what came from either model's old weights. Do it in place: graphs read it."""
        return None


class Cache(Protocol):
    """The drafter's paged K/V."""

    def slots(self, rows: Rows, batch: Batch, num_tokens: int) -> dict[str, Tensor]:
        """Where each layer writes these rows. Empty before the cache exists."""

    def attending(
        self, attn_pass: Pass, batch: Batch, rows_each: int
    ) -> AbstractContextManager[None]:
        """While open, the drafter's layers write these rows and attend for them."""


@dataclass(frozen=True)
class DraftModel:
    """A loaded drafter, and the buffers that it drafts from."""

    model: Any
    cache: Cache
    batch: Batch
    rules: Rules
    hidden_size: int
    dtype: torch.dtype
    head_dtype: torch.dtype  # the target's, if the head is borrowed
    max_num_tokens: int
    # [axes, rows] of the target's latest pass, where images can make them differ from `Rows`'.
    target_mrope_positions: Tensor | None


class Proposer(DraftSource):
    def __init__(self, drafter: DraftModel) -> None:
        self.drafter = drafter
        self.model = drafter.model
        self.batch = batch = drafter.batch
        self.rules = drafter.rules
        self.rows = Rows.make(batch.max_num_reqs, drafter.max_num_tokens, batch.device)
        self.to_target: Tensor | None = getattr(self.model, "draft_id_to_target_id", None)
        self.to_draft = None if self.to_target is None else _inverse(self.to_target, batch)

    def weights_changed(self) -> None:
        if self.to_target is not None and self.to_draft is not None:
            self.to_draft.copy_(_inverse(self.to_target, self.batch))

    def candidates(
        self, pool: Pool, hidden: Tensor, num_reqs: int, level: int | None = None
    ) -> Candidates:
        """`hidden` has each request's nodes at `level`, or else its one row for each level."""
        hidden = hidden.to(self.drafter.head_dtype).unflatten(0, (num_reqs, -1))
        most = max(chunk_rows(self.batch.vocab_size) // hidden.shape[1], 1)
        parts = [
            self.shortlist(self._logits(pool, hidden[cut], cut.start, level), cut.start, level)
            for cut in even_chunks(num_reqs, most)
        ]
        return Candidates(*map(torch.cat, zip(*parts, strict=True))) if parts[1:] else parts[0]

    def shortlist(self, logits: Tensor, first_request: int, level: int | None) -> Candidates:
        return shortlist(logits, self.to_target, self.batch, level, first_request=first_request)

    def _logits(self, pool: Pool, hidden: Tensor, first_request: int, level: int | None) -> Tensor:
        """[requests, rows, the drafter's vocabulary], after the rules that name tokens."""
        rows = hidden.flatten(0, 1)
        if self.to_target is None:
            logits = self.model.compute_logits(rows)[:, : self.batch.vocab_size]
        else:  # `compute_logits` would spread them over the target's whole vocabulary
            logits = self.model.logits_processor(self.model.lm_head, rows)
        logits = logits.unflatten(0, (len(hidden), -1))
        lists = self.rules.lists
        steer_drafts(logits, self.to_draft, pool, self.batch, lists, level, first_request)
        return logits

    def expand(
        self,
        pool: Pool,
        candidates: Candidates,
        guide: Guide,
        level: int,
        beam: int,
        transition: Markov | Edges | None = None,
        *,
        noised: bool = True,
    ) -> None:
        vocabulary = None
        if self.to_target is not None and self.to_draft is not None:
            vocabulary = Vocabulary(self.to_target, self.to_draft)
        state = pool, self.batch, self.rules.penalties
        expand(*state, candidates, vocabulary, guide, level, beam, transition, noised=noised)

    def attending(
        self,
        query_start_loc: Tensor,
        num_reqs: int,
        num_tokens: int,
        rows_each: int,
        lone_rows: Tensor | None = None,
    ) -> AbstractContextManager[None]:
        batch = self.batch
        counts = batch.idx_mapping, batch.num_reqs, num_reqs, num_tokens
        attn_pass = Pass(self.rows, query_start_loc, *counts, batch.window, lone_rows)
        return self.drafter.cache.attending(attn_pass, batch, rows_each)


def _inverse(to_target: Tensor, batch: Batch) -> Tensor:
    """Each target token's id in the drafter's vocabulary, or -1. `to_target` holds offsets."""
    ids = torch.arange(len(to_target), device=batch.device)
    table = ids.new_full((batch.vocab_size + 1,), -1, dtype=torch.int32)
    table[(ids + to_target).clamp(0, batch.vocab_size)] = ids.int()
    return table
