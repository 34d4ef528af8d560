"""Changes to vLLM's samplers."""

from collections.abc import Callable
from typing import Any

from vllm_dflash.model_executor.patches.checks import replace_member, wrap


def verify_in_chunks_of(num_bytes: int) -> None:
    """vLLM keeps room for a gigabyte of float32 logits, and for top-k over every draft at once."""
    from vllm.v1.sample.ops import topk_topp_triton
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    from vllm_dflash.compat import IS_0_35

    def patch(original: Callable[..., None], device: Any, rows: int, vocab: int) -> None:
        original(device, min(rows, rejection_sampler.get_max_chunk_logits(vocab)), vocab)

    replace_member(rejection_sampler, "MAX_CHUNK_BYTES", num_bytes, int)
    if not IS_0_35:  # which reserves none
        wrap(topk_topp_triton, "reserve_workspace", patch, expects="rows")
