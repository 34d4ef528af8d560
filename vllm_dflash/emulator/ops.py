"""Torch versions of the compiled ops that vLLM calls without a native fallback."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    x = input.float()
    x = (x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(out.dtype)
    if weight is not None and weight.ndim == 2:  # one row per index of the first dimension
        weight = weight.view(len(weight), *[1] * (x.ndim - 2), -1)
    out.copy_(x if weight is None else x * weight)


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    cos, sin = cos_sin_cache[positions.flatten(), None].chunk(2, -1)
    for tensor in (query,) if key is None else (query, key):
        x = tensor.view(len(cos), -1, head_size)[..., : cos_sin_cache.shape[-1]]
        a, b = x.chunk(2, -1) if is_neox else (x[..., 0::2], x[..., 1::2])
        new_a, new_b = a * cos - b * sin, b * cos + a * sin
        a.copy_(new_a)
        b.copy_(new_b)


def experts(
    self: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **unused: Any
) -> Tensor:
    """Every SwiGLU expert on every token, then a weighted pick: the shapes stay static."""
    gate, up = torch.einsum("th,eih->tei", x, layer.w13_weight).chunk(2, -1)
    each = torch.einsum("tei,ehi->teh", F.silu(gate) * up, layer.w2_weight)
    if layer.expert_map is not None:  # this rank holds only some experts
        topk_ids = layer.expert_map[topk_ids.long()]
    picked = topk_ids[..., None] == torch.arange(each.shape[1])
    return (each * (picked * topk_weights[..., None]).sum(1)[..., None]).sum(1).to(x.dtype)


def install() -> None:
    UnquantizedFusedMoEMethod.forward_native = experts  # vLLM leaves MoE to such platforms
    UnquantizedFusedMoEMethod.is_monolithic = False
    _custom_ops.rms_norm = rms_norm
    _custom_ops.rotary_embedding = rotary_embedding
