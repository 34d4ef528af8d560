"""Our attention kernel behind vLLM's attention layers, with the metadata that selects it."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backend import AttentionType
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.utils import AttentionGroup

from vllm_dflash.spec_decode.buffers import PageTable
from vllm_dflash.spec_decode.kernels import attention
from vllm_dflash.spec_decode.kernels.tiles import Pass, Tiles, plan_tiles
from vllm_dflash.spec_decode.kernels.tuning import tuning_for

# Their caches are [pages, heads, page size, K and V].
BACKENDS = ("FLASH_ATTN", "TRITON_ATTN")
CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3")


def obstacle(layer: Any) -> str | None:
    """Why our kernel cannot stand in for this layer's."""
    if not isinstance(layer, Attention) or layer.attn_type != AttentionType.DECODER:
        return f"{type(layer).__name__} layers"
    if (name := layer.get_attn_backend().get_name()) not in BACKENDS:
        return f"the {name} attention back end"
    if layer.kv_cache_dtype not in CACHE_DTYPES:
        return f"a {layer.kv_cache_dtype} K/V cache"
    if layer.head_size != layer.head_size_v or layer.head_size > 256:
        return "this head size"
    impl: Any = layer.impl
    if impl.alibi_slopes is not None or getattr(impl, "chunk_lookback", -1) >= 0:
        return "ALiBi or chunked attention"
    return None


def outruns_backend(layer: Any) -> bool:
    """Whether our kernel is known to be the faster for this layer's chains at short contexts."""
    return (
        obstacle(layer) is None
        and current_platform.is_cuda()
        and current_platform.is_device_capability(90)
        and layer.head_size <= 64
        and not layer.kv_cache_dtype.startswith("fp8")
    )


def flash_reads_context(layer: Any) -> bool:
    """Whether FlashAttention 3 can attend to this layer's context on our kernel's behalf."""
    return (
        getattr(layer.impl, "vllm_flash_attn_version", None) == 3
        and layer.sliding_window is None
        and not layer.kv_cache_dtype.startswith("fp8")
    )


def page_table(group: AttentionGroup, tables: BlockTables) -> PageTable:
    size = tables.block_sizes[group.kv_cache_group_id]
    stride = group.kernel_block_stride * (group.kernel_block_size or 0)
    return PageTable(tables.block_tables[group.kv_cache_group_id].gpu, size, stride or size)


@dataclass
class RowMetadata:
    """For one pass and one cache group."""

    work: Pass
    table: PageTable
    rows_each: int | None  # a request's usual number of rows; None to tile for long contexts
    short: bool = False  # our kernel has few keys to read
    causal: bool = False
    # FlashAttention's metadata for the requests' contexts alone, and their lengths by state row.
    context: tuple[Any, Tensor] | None = None
    tiles: dict[tuple[int, int, int], Tiles] = field(default_factory=dict)


def flash_context(
    output: Tensor, query: Tensor, cache: Tensor, flash: Any, scores: attention.Layer
) -> Tensor:
    """Attend to the contexts, which FlashAttention reads faster when they are long: the LSE."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func  # needs a GPU

    keys, values = map(canonicalize_singleton_dim_strides, cache.transpose(1, 2).chunk(2, -1))
    _, lse = flash_attn_varlen_func(
        query, keys, values, flash.max_query_len, flash.query_start_loc, flash.max_seq_len,
        seqused_k=flash.seq_lens, softmax_scale=scores.scale, softcap=scores.softcap,
        block_table=flash.block_table, out=output, scheduler_metadata=flash.scheduler_metadata,
        num_splits=flash.max_num_splits, fa_version=3, return_softmax_lse=True,
    )  # fmt: skip
    return lse


def _attend(
    impl: Any, layer: Any, query: Tensor, cache: Tensor, metadata: RowMetadata, output: Tensor
) -> Tensor:
    work, (_, q_heads, size), heads = metadata.work, query.shape, cache.shape[1]
    shape = heads, q_heads // heads, size
    if shape not in metadata.tiles:
        each = metadata.rows_each and metadata.rows_each * shape[1]
        units = current_platform.num_compute_units(query.device.index)
        head_bytes = size * output.element_size()
        tuning = tuning_for(work.tokens * q_heads, each, head_bytes, units, metadata.short)
        metadata.tiles[shape] = plan_tiles(work, *shape[:2], tuning)
    descales: tuple[Tensor | None, ...] = (None, None, None)
    if impl.kv_cache_dtype.startswith("fp8"):
        cache = cache.view(current_platform.fp8_dtype())
        q_scale = layer._q_scale if query.dtype == cache.dtype else None
        descales = q_scale, layer._k_scale, layer._v_scale
    scores = attention.Layer(
        impl.scale,
        window=impl.sliding_window[0] + 1,
        softcap=float(impl.logits_soft_cap),
        causal=metadata.causal,
        sinks=impl.sinks,
        descales=descales,
    )
    context = None
    if metadata.context is not None:
        flash, lengths = metadata.context
        context = attention.Context(flash_context(output, query, cache, flash, scores), lengths)
    tiles = metadata.tiles[shape]
    attention.attend(output, query, cache, metadata.table, work, tiles, scores, context)
    return output


@functools.cache
def _routed(stock: Any) -> type:
    """A back end's implementation that serves its own metadata as before, and ours too."""

    def forward(self: Any, layer: Any, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        _, _, cache, metadata = args
        if isinstance(metadata, RowMetadata):
            return _attend(self, layer, query, cache, metadata, kwargs["output"])
        return stock.forward(self, layer, query, *args, **kwargs)

    return type(stock.__name__, (stock,), {"forward": forward, "takes_rows": True})


def route(layers: Iterable[Any]) -> None:
    """Let these layers take `RowMetadata`. The compiled model sees no difference."""
    for layer in layers:
        if not hasattr(layer.impl, "takes_rows"):
            layer.impl.__class__ = _routed(layer.impl.__class__)
