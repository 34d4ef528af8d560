"""The metadata that sends a latent layer to us, and the attention that it then gets."""

from torch import Tensor
from vllm.platforms import current_platform

from vllm_dflash.model_executor.attention.latent.flash import FlashPass
from vllm_dflash.model_executor.attention.metadata import RowMetadata
from vllm_dflash.spec_decode.kernels.attention.attend import Context
from vllm_dflash.spec_decode.kernels.attention.heads import Heads
from vllm_dflash.spec_decode.kernels.attention.latent import tuning
from vllm_dflash.spec_decode.kernels.attention.latent.attend import Query, Scales, attend_latent
from vllm_dflash.spec_decode.kernels.attention.tiles import Tiles, plan_tiles


class AllDecoding:
    """To vLLM's layer, a batch with no prompt.

    The layer then projects every query onto the latents, calls `forward_mqa`, and projects the
    result back, with its own weights and adapters.
    """

    num_prefills = 0
    prefill = None
    shardq = None

    def __init__(self, num_tokens: int) -> None:
        self.num_actual_tokens = self.num_decode_tokens = self.num_decodes = num_tokens
        self.decode = self


class LatentMetadata(AllDecoding):
    """FlashAttention may take whole chains, or the contexts alone. Our kernel does the rest."""

    def __init__(self, rows: RowMetadata, flash: FlashPass | None = None) -> None:
        super().__init__(rows.attn_pass.num_tokens)
        self.rows = rows
        self.flash = flash

    def attend(self, out: Tensor, query: Query, cache: Tensor, scales: Scales) -> None:
        context = None
        if self.flash is not None:
            lse = self.flash.attend(out, query, cache, scales.softmax)
            if self.flash.causal:
                return
            context = Context(lse, self.flash.context_lens)
        rows = self.rows
        if rows.attn_pass.lone_rows is not None:
            out.zero_()  # a NaN in another row could upset the router of the experts
        attend_latent(
            out, query, cache, rows.table, rows.attn_pass, self._tiles(out, cache), scales, context
        )

    def _tiles(self, out: Tensor, cache: Tensor) -> Tiles:
        """The first layer plans them, and the others reuse them."""
        num_tokens, num_heads, rank = out.shape
        heads = Heads(1, num_heads, cache.shape[2], rank)
        planned = self.rows.planned
        if heads not in planned:
            load = num_tokens * num_heads, current_platform.num_compute_units(out.device.index)
            if self.flash is None:
                wanted = tuning.tuning_for(*load, short=self.rows.short)
            else:
                wanted = tuning.tuning_after_context(*load)
            fitted = tuning.for_device(wanted, out.element_size(), out.device)
            planned[heads] = plan_tiles(self.rows.attn_pass, 1, num_heads, fitted)
        return planned[heads]
