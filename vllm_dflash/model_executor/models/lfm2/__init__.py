"""LFM2 as a target. This module is light to import: the classes load in the worker."""

from typing import TYPE_CHECKING

from vllm_dflash.model_executor import patches

if TYPE_CHECKING:
    from vllm.config import ModelConfig

_CLASSES = {
    "Lfm2ForCausalLM": f"{__name__}.text:TappedLfm2",
    "Lfm2MoeForCausalLM": f"{__name__}.text:TappedLfm2Moe",
    "Lfm2VlForConditionalGeneration": f"{__name__}.vision:TappedLfm2Vl",
}


def install(model_config: "ModelConfig") -> None:
    """Call with the target's config, whatever the target. A user's own overrides win."""
    if _CLASSES.keys().isdisjoint(model_config.architectures):
        return
    # All three, as LFM2-VL looks its language model up by name.
    model_config.model_class_overrides = _CLASSES | model_config.model_class_overrides
    patches.forget_model_classes()
