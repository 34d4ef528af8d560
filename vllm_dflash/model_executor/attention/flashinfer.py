"""FlashInfer, which serves only the portable path."""

from vllm_dflash.model_executor.attention.backend import FLOAT_CACHES, Backend


class FlashInfer(Backend):
    """Its layers write K/V before they attend, and keep sinks and windows as the others do."""

    backend_class, impl_class = "FlashInferBackend", "FlashInferImpl"
    cache_dtypes = FLOAT_CACHES  # with a quantised one, the query's type depends on the card
    plans_on_host = True

    def expects_ragged_graphs(self) -> bool:
        return False
