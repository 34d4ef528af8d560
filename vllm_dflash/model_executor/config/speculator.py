"""What vLLM asks about our speculator: its own config for the drafter's family, amended."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from vllm_dflash.settings import SETTINGS, Settings

DRAFTER_SPECULATOR = "vllm_dflash.model_executor.worker.speculator.DrafterSpeculator"
COPY_SPECULATOR = "vllm_dflash.model_executor.worker.speculator.CopySpeculator"
DELEGATED_SPECULATOR = "vllm_dflash.model_executor.worker.delegated.DelegatedFactory"

if TYPE_CHECKING:
    Stock = Any
else:
    Stock = object


class Amendments(Stock):
    """Mixed in ahead of one of vLLM's `SpeculatorConfig` classes."""

    @property
    def settings(self) -> Settings:
        return SETTINGS.of(self.spec_config)

    @property
    def speculator_class(self) -> str:
        if self.settings.delegated:
            return DELEGATED_SPECULATOR if self.settings.copy else self.stock_speculator_class
        return DRAFTER_SPECULATOR if self.settings.drafter else COPY_SPECULATOR

    @property
    def stock_speculator_class(self) -> str:
        return super().speculator_class

    @property
    def prefer_dense_token_history(self) -> bool:
        return self.settings.copy

    # vLLM sizes the drafter by `num_speculative_tokens`, which for us also counts copied tokens.

    @property
    def num_query_tokens(self) -> int:
        return super().num_query_tokens - (self.settings.max_draft_len - self.settings.depth)

    @property
    def num_lookahead_tokens(self) -> int:
        if self.settings.delegated or self.settings.block:
            return super().num_lookahead_tokens
        return self.settings.depth

    def hash_factors(self) -> list[Any]:
        settings = self.settings
        taps = settings.drafter and list(settings.drafter.taps)
        shape = [settings.depth, settings.max_draft_len, settings.tree, settings.delegated]
        return [*super().hash_factors(), *shape, taps, settings.fp8 and settings.options.draft_fp8]


@cache
def amended(stock: type[SpeculatorConfig]) -> type[SpeculatorConfig]:
    """Made on demand, since any draft model may declare a config class of its own."""
    return type(f"Adaptive{stock.__name__}", (Amendments, stock), {})


def normalising(stock: Any, overrides: Mapping[str, Any]) -> Any:
    """`stock`, reading the drafter's config with `overrides` applied before vLLM's rewrites."""

    class Normalising(stock):
        @classmethod
        def draft_hf_overrides(cls, spec: SpeculativeConfig) -> Callable[..., PreTrainedConfig]:
            return partial(_normalise, overrides, super().draft_hf_overrides(spec))

    return Normalising


def _normalise(
    overrides: Mapping[str, Any],
    rewrite: Callable[[PreTrainedConfig], PreTrainedConfig],
    config: PreTrainedConfig,
) -> PreTrainedConfig:
    config.update(deepcopy(dict(overrides)))
    rope = getattr(config, "rope_parameters", None) or {}
    for key in rope.keys() & overrides.keys():  # transformers has already moved such keys there
        rope[key] = overrides[key]
    return rewrite(config)
