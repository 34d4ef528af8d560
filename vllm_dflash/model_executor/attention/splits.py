"""Bounds the memory that FlashAttention 3 takes to split long contexts over the card.

It keeps a float32 output for each token and split. vLLM allows 32 splits in any step that is no
larger than its largest graph, and ours are large: such a step would need gigabytes that start-up
never saw. A large step fills the card with few splits.
"""

from collections.abc import Iterable
from typing import Any

from vllm.v1.worker.utils import AttentionGroup

from vllm_dflash.model_executor import patches

SPLIT_TOKENS = 4096  # tokens times splits


def limit_splits(groups: Iterable[AttentionGroup]) -> None:
    """In every pass from now on: ours, the fallback's, and those of vLLM's speculator."""
    builders = {each for group in groups for each in group.metadata_builders}
    for builder in builders:
        builder = getattr(builder, "causal_builder", builder)  # of a composite's two
        kinds = {kind.__name__ for kind in type(builder).__mro__}  # importing them needs a GPU
        if "FlashAttentionMetadataBuilder" in kinds:
            patches.before_each_build(builder, _limit)
        elif "FlashAttnMLAMetadataBuilder" in kinds:
            patches.before_each_latent_decode(builder, _limit)


def _limit(builder: Any, num_tokens: int) -> None:
    """It depends on nothing but the padded size, so a graph's replay splits as its capture did."""
    patches.limit_flash_splits(builder, max(SPLIT_TOKENS // max(num_tokens, 1), 1))
