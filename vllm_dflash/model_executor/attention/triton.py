"""vLLM's Triton back end."""

from typing import Any

from vllm_dflash.model_executor.attention.backend import Backend


class Triton(Backend):
    backend_class, impl_class = "TritonAttentionBackend", "TritonAttentionImpl"
    known_arguments = Backend.known_arguments | {"use_alibi_sqrt", "chunk_lookback"}

    def obstacle(self, impl: Any) -> str | None:
        return super().obstacle(impl) or ("chunked attention" if impl.chunk_lookback >= 0 else None)
