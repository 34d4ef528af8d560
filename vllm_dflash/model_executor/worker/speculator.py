"""What vLLM sees in place of a speculator. It loads the drafter; the runner does the drafting."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator, DraftModelSpeculator

from vllm_dflash.model_executor import patches
from vllm_dflash.model_executor.attention.draft_cache import DraftCache
from vllm_dflash.model_executor.config.selection import SELECTION
from vllm_dflash.model_executor.models.drafters.fp8 import Fp8Copy, use_fp8
from vllm_dflash.model_executor.models.drafters.loading import load_drafter
from vllm_dflash.model_executor.models.drafters.registry import drafter_family
from vllm_dflash.settings import SETTINGS
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.proposers.base import DraftModel, DraftSource
from vllm_dflash.spec_decode.rules import Rules


class Listener(Protocol):
    """Takes the calls that vLLM makes to a speculator."""

    model_state: Any
    supports_mm_inputs: bool

    def capture_graphs(self) -> None: ...

    def profile_drafter(self, aux_hidden_states: list[Tensor]) -> None: ...

    def commit_fallback(
        self, aux_hidden_states: list[Tensor], num_tokens: int, num_sampled: Tensor, metadata: Any
    ) -> None: ...


class StandIn(BaseSpeculator):
    """The base of both our speculators."""

    listener: Listener
    draft_tokens: Tensor
    fp8_copies: Sequence[Fp8Copy] = ()

    def make_proposer(self, batch: Batch, rules: Rules) -> DraftSource | None:
        return None

    def aux_hidden_size(self, target: nn.Module, hidden_size: int) -> int:
        """The width of the target's hidden states that the drafter reads."""
        return hidden_size

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        pass

    def capture(self) -> None:
        self.listener.capture_graphs()

    def propose(  # type: ignore[override]
        self,
        input_batch: InputBatch,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,
        *args: Any,
        dummy_run: bool = False,
        is_profile: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        """Proposes nothing: the next step makes its own drafts."""
        states = aux_hidden_states or [last_hidden_states]
        if is_profile:
            self.listener.profile_drafter(states)
        elif not dummy_run:
            self.listener.commit_fallback(
                states, input_batch.num_tokens, num_sampled, attn_metadata
            )
        return self.draft_tokens[: input_batch.num_reqs]


class CopySpeculator(StandIn):
    """For a target with no drafter."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        shape = vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens
        self.draft_tokens = torch.zeros(shape, dtype=torch.int64, device=device)


class DrafterSpeculator(StandIn, DraftModelSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        DraftModelSpeculator.__init__(self, vllm_config, device)
        self.use_draft_logits = False  # matching needs none
        spec = self.speculative_config
        family = drafter_family(spec, SELECTION.of(spec).stock)
        assert family is not None, "or else vLLM's own speculator would draft"
        self.family = family

    def load_draft_model(self, target_model: nn.Module, target_attn_layer_names: Any) -> nn.Module:
        with patches.triton_where_refused():
            return load_drafter(self.family, target_model, self.vllm_config)

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self.supports_mm_inputs = False
        self.cache = DraftCache(self.vllm_config, self.model, self.draft_attn_layer_names)
        settings = SETTINGS.of(self.speculative_config)
        self.fp8_copies = use_fp8(self.model, settings.options.draft_fp8, self.vllm_config)
        # The compile cache's key must tell the two forms of the drafter apart.
        SETTINGS.set(self.speculative_config, replace(settings, fp8=bool(self.fp8_copies)))

    def make_proposer(self, batch: Batch, rules: Rules) -> DraftSource:
        dtype = self.draft_model_config.dtype
        # A batch is padded for drafting, so it can have more rows than the largest step.
        padded_tokens = batch.max_num_reqs * (self.vllm_config.num_speculative_tokens + 1)
        runner = self.listener
        rope = runner.supports_mm_inputs and getattr(runner.model_state, "rope_state", None)
        drafter = DraftModel(
            model=self.model,
            cache=self.cache,
            batch=batch,
            rules=rules,
            hidden_size=self.hidden_size,
            dtype=dtype,
            head_dtype=getattr(getattr(self.model, "lm_head", None), "params_dtype", dtype),
            max_num_tokens=max(self.max_num_tokens, padded_tokens),
            target_mrope_positions=rope.positions if rope else None,
        )
        return self.family.make_proposer(self.speculative_config, drafter)

    def aux_hidden_size(self, target: Any, hidden_size: int) -> int:
        return aux_hidden_size(self.speculative_config, target, hidden_size)


def aux_hidden_size(spec: SpeculativeConfig, target: Any, hidden_size: int) -> int:
    if not spec.uses_aux_hidden_states:
        return hidden_size
    taps = get_eagle3_aux_layers_from_config(spec)
    return hidden_size * len(taps or target.get_eagle3_default_aux_hidden_state_layers())
