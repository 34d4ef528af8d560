"""The causal convolution in front of a scan, in which each row reads its own ancestors."""

import torch
from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.recurrent.pages import Pages, Scratch
from vllm_dflash.spec_decode.kernels.recurrent.routes import (
    BLOCK_FIELDS,
    SOURCE_BLOCK,
    LayerMetadata,
    Routes,
)

ELEMENTS = 2048  # of one program


@skippable
@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["blocks"])
def _convolve(
    qkv: tl.tensor, out: tl.tensor, inputs: tl.tensor, input_stride: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, pages: Pages, scratch: Scratch, routes: Routes, blocks: tl.tensor,
    num_tokens: tl.tensor, capacity: tl.tensor, HK: tl.constexpr, HV: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, HISTORY: tl.constexpr, LOG: tl.constexpr, ROWS: tl.constexpr,
    VALUES_FIRST: tl.constexpr, L2_NORM: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 2 * HK * K + HV * V
    # A program writes one head of queries or of keys, or as many channels of the values.
    head = tl.program_id(1)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = head * K + tl.arange(0, K)[None, :]
    channel = column  # of the inputs
    if VALUES_FIRST:
        shift = tl.where(head < HK, HV * V + HK * K, HV * V - HK * K)
        channel += tl.where(head < 2 * HK, shift, -2 * HK * K)
    inside = row < num_tokens
    exists = column < CHANNELS
    request = tl.load(routes.request + row, inside, -1)
    mask = (request >= 0) & exists
    block = tl.load(blocks + request * BLOCK_FIELDS + SOURCE_BLOCK, request >= 0, 0).to(tl.int64)
    conv_state = pages.conv_state + block * pages.conv_stride + channel * pages.channel_stride
    last_tap = weight + channel * (HISTORY + 1) + HISTORY

    own = tl.load(inputs + row * input_stride + channel, inside & exists, 0.0)
    acc = own.to(tl.float32) * tl.load(last_tap, exists, 0.0).to(tl.float32)
    for back in tl.static_range(HISTORY):
        source = tl.load(routes.conv_sources + row * HISTORY + back, inside, 0).to(tl.int64)
        new = tl.load(inputs + source * input_stride + channel, mask & (source >= 0), 0.0)
        saved = conv_state + (-1 - source) * pages.entry_stride
        old = tl.load(saved, mask & (source < 0) & (block > 0), 0.0)
        tap = tl.load(last_tap - 1 - back, exists, 0.0).to(tl.float32)
        acc += (new.to(tl.float32) + old.to(tl.float32)) * tap
    if bias is not None:
        acc += tl.load(bias + channel, exists, 0.0).to(tl.float32)
    acc *= tl.sigmoid(acc)

    in_scratch = mask & (row < capacity)
    tl.store(scratch.inputs + row * CHANNELS + channel, own, in_scratch)
    if head < 2 * HK:
        if L2_NORM:
            acc *= tl.rsqrt(tl.sum(acc * acc, 1) + 1e-6)[:, None]
            acc *= tl.where(head < HK, K**-0.5, 1.0)
        if head >= HK:
            tl.store(scratch.keys + row * (HK * K) + column - HK * K, acc, in_scratch)
    else:  # the scan skips padding, whose output must still be finite
        padding = inside & exists & (request < 0)
        tl.store(out + row * (HV * V) + column - 2 * HK * K, tl.zeros_like(acc), padding)
    tl.store(qkv + row * CHANNELS + column, acc, mask)


def convolve(
    out: Tensor,  # [tokens, HV * V]: the layer's output, whose padding this clears
    inputs: Tensor,  # [tokens, channels]
    weight: Tensor,  # [channels, 1, HISTORY + 1]
    bias: Tensor | None,
    pages: Pages,
    metadata: LayerMetadata,
    *,
    values_first: bool = False,  # the inputs are values, keys, queries: Mamba2's x, B, C
    l2_norm: bool = False,  # keys get length 1, and queries length 1 / sqrt(K)
) -> Tensor:
    """SiLU of the convolution, as queries, keys and values side by side: [tokens, channels]."""
    sizes = metadata.sizes
    qkv = torch.empty(inputs.shape, dtype=inputs.dtype, device=inputs.device)
    rows = max(ELEMENTS // sizes.K, 1)
    _convolve[(triton.cdiv(len(inputs), rows), triton.cdiv(sizes.channels, sizes.K))](
        qkv=qkv,
        out=out,
        inputs=inputs,
        input_stride=inputs.stride(0),
        weight=weight,
        bias=bias,
        pages=pages,
        scratch=metadata.scratch,
        routes=metadata.routes,
        blocks=metadata.routes.blocks[metadata.group],
        num_tokens=len(inputs),
        capacity=len(metadata.scratch.inputs),
        **sizes._asdict(),
        ROWS=rows,
        VALUES_FIRST=values_first,
        L2_NORM=l2_norm,
        num_warps=8,
    )
    return qkv
