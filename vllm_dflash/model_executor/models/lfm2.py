"""Selects our LFM2 classes for an engine. Light to import: the classes load in the worker."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig

_PACKAGE = __name__.rpartition(".")[0]
_CLASSES = {
    "Lfm2ForCausalLM": f"{_PACKAGE}.lfm2_text:TappedLfm2",
    "Lfm2MoeForCausalLM": f"{_PACKAGE}.lfm2_text:TappedLfm2Moe",
    "Lfm2VlForConditionalGeneration": f"{_PACKAGE}.lfm2_vl:TappedLfm2Vl",
}


def install(model_config: "ModelConfig") -> None:
    """Call with the target's config, whatever the target. A user's own overrides win."""
    if _CLASSES.keys().isdisjoint(model_config.architectures):
        return
    from vllm.model_executor.model_loader import utils

    # All three, as LFM2-VL looks its language model up by name.
    model_config.model_class_overrides = _CLASSES | model_config.model_class_overrides
    # An earlier engine in this process may have left the stock class cached for this model.
    utils._MODEL_ARCH_BY_HASH.clear()
