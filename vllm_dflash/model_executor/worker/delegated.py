"""vLLM's own speculator, for a drafter that no proposer of ours runs, with copying beside it."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.config import replace as replace_config
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_dflash.model_executor.capabilities.speculator import (
    follows_captured_step,
    stock_speculator,
)
from vllm_dflash.model_executor.worker.speculator import Listener, aux_hidden_size
from vllm_dflash.settings import SETTINGS
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.proposers.base import DraftSource
from vllm_dflash.spec_decode.proposers.delegated import DelegatedDrafts
from vllm_dflash.spec_decode.rules import Rules

if TYPE_CHECKING:
    Stock = Any
else:
    Stock = object

CHEAP_CONTEXT_ROWS = 512  # up to which storing them costs little more than reading the weights


class Delegated(Stock):
    """Mixed in ahead of one of vLLM's speculators."""

    chains: Tensor  # the runner's drafts by `req_idx`, with room for a copy
    depth: int
    widest: int  # the most rows that a request verifies
    follows_captured_step: bool  # if the engine has one
    listener: Listener | None = None

    def make_proposer(self, batch: Batch, rules: Rules) -> DraftSource:
        return DelegatedDrafts(batch, self.chains)

    def aux_hidden_size(self, target: nn.Module, hidden_size: int) -> int:
        if not self.follows_captured_step:
            return 0  # the speculator gets them from vLLM
        return aux_hidden_size(self.speculative_config, target, hidden_size)

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        """A block drafter's graph stores this many of the target's rows in the drafter's cache.

        vLLM counts none for a copy, and launches the rest one kernel at a time.
        """
        with_copies = min(num_reqs * self.widest, CHEAP_CONTEXT_ROWS, self.max_num_tokens)
        return max(super()._num_graph_context_tokens(num_reqs), with_copies)

    def capture(self) -> None:
        super().capture()
        if self.listener:
            self.listener.capture_graphs()

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """At the end of vLLM's step."""
        if self.listener and not kwargs.get("dummy_run"):
            states = [last_hidden_states]
            self.listener.commit_fallback(states, input_batch.num_tokens, num_sampled, None)
        inputs = attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states, num_sampled
        return self.draft(input_batch, *inputs, *args, **kwargs)

    def draft(self, *args: Any, num_speculative_tokens: int | None = None, **kwargs: Any) -> Tensor:
        """vLLM's `propose`, with each chain as wide as a row of `chains`."""
        if num_speculative_tokens is not None:
            num_speculative_tokens = min(num_speculative_tokens, self.depth)
        drafts = super().propose(*args, num_speculative_tokens=num_speculative_tokens, **kwargs)
        room = self.chains.shape[1] - drafts.shape[1]
        return F.pad(drafts, (0, room), value=-1) if room else drafts


class DelegatedFactory(BaseSpeculator):
    """The class that vLLM is told to build. It gives the drafter's usual one, with `Delegated`."""

    def __new__(
        cls, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> Any:
        config = _without_copies(vllm_config)
        stock = stock_speculator(config)
        members = {"widest": vllm_config.num_speculative_tokens + 1}  # its `__init__` needs that
        speculator = type(stock.__name__, (Delegated, stock), members)(config, device)
        speculator.chains = req_states.draft_tokens
        speculator.depth = config.num_speculative_tokens
        settings = SETTINGS.of(vllm_config.speculative_config)
        speculator.follows_captured_step = follows_captured_step(vllm_config, settings)
        return speculator


def _without_copies(config: VllmConfig) -> VllmConfig:
    """vLLM sizes a speculator by `num_speculative_tokens`, which for us also counts a copy."""
    spec = copy.copy(config.speculative_config)
    settings = SETTINGS.of(spec)
    SETTINGS.set(spec, replace(settings, max_draft_len=settings.depth, copy=False))
    spec.num_speculative_tokens = settings.depth
    # A shallow copy, so that both know every layer. vLLM derives these sizes from the depth.
    compilation = copy.copy(config.compilation_config)
    compilation.cudagraph_capture_sizes = None
    compilation.max_cudagraph_capture_size = None
    return replace_config(config, speculative_config=spec, compilation_config=compilation)
