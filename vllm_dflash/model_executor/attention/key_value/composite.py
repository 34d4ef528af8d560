"""Pairs of back ends on one cache: Triton's for two-way attention over images, another for text.

Steps that read an image take the fallback, so to the captured step a pair is its second half.
"""

from typing import Any, ClassVar

from vllm_dflash.model_executor.attention.backend import Backend
from vllm_dflash.model_executor.attention.key_value.flash import Flash
from vllm_dflash.model_executor.attention.key_value.flashinfer import FlashInfer


class Composite(Backend):
    impl_class = "CompositeAttentionImpl"
    for_text: ClassVar[Backend]

    def obstacle(self, impl: Any) -> str | None:
        return super().obstacle(impl) or self.for_text.obstacle(impl.get_impl_variants()[-1])

    def expects_ragged_graphs(self) -> bool:
        return self.for_text.expects_ragged_graphs()

    def builder_class(self, vllm_backend: Any) -> Any:
        return vllm_backend.causal_backend_cls.get_builder_cls()


class TritonFlash(Composite):
    backend_class = "TritonFlashAttentionBackend"
    for_text = Flash()


class TritonFlashInfer(Composite):
    backend_class = "TritonFlashInferBackend"
    for_text = FlashInfer()
    plans_on_host = True
