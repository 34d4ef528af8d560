"""What the proposers that run a model have in common."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBuffers

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool, Rows, Verdict
from vllm_dflash.spec_decode.kernels.candidates import Candidates, shortlist
from vllm_dflash.spec_decode.kernels.tiles import Pass


class Cache(Protocol):
    """The drafter's paged K/V."""

    def slots(self, rows: Rows, tokens: int) -> dict[str, Tensor]:
        """Where each layer writes these rows. Empty before the cache exists."""

    def attending(self, work: Pass, rows_each: int) -> AbstractContextManager[None]:
        """While open, the drafter's layers write these rows and attend for them."""


class Proposer(ABC):
    """Both methods only launch device work on fixed buffers, so both can be captured."""

    def __init__(self, model: Any, cache: Cache, batch: Batch, max_tokens: int) -> None:
        self.model, self.cache, self.batch = model, cache, batch
        self.rows = Rows(InputBuffers(batch.max_requests, max_tokens, batch.device))
        self.to_target: Tensor | None = getattr(model, "draft_id_to_target_id", None)

    @abstractmethod
    def draft(self, pool: Pool, requests: int, depth: int, beam: int) -> None:
        """Fill the pool with `beam` drafts at each depth."""

    @abstractmethod
    def ingest(self, features: Tensor, query_start: Tensor, verdict: Verdict) -> None:
        """Extend the cache by the committed tokens, given the target's features for its rows."""

    def candidates(self, hidden: Tensor, requests: int, level: int | None = None) -> Candidates:
        if self.to_target is None:
            logits = self.model.compute_logits(hidden)
        else:  # `compute_logits` would spread them over the target's whole vocabulary
            logits = self.model.logits_processor(self.model.lm_head, hidden)
        logits = logits[:, : self.batch.vocab_size].unflatten(0, (requests, -1))
        return shortlist(logits, self.to_target, self.batch, level)

    def attending(
        self, query_start: Tensor, requests: int, tokens: int, rows_each: int
    ) -> AbstractContextManager[None]:
        batch = self.batch
        work = Pass(
            self.rows, query_start, batch.row, batch.requests, requests, tokens, batch.window
        )
        return self.cache.attending(work, rows_each)
