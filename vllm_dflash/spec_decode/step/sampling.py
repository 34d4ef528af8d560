"""Sampling the target at every verified row, exactly as plain decoding would sample it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_dflash.compat import apply_min_p, apply_top_k_then_p, async_tensor_h2d, gumbel_sample
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Masks, Tree
from vllm_dflash.spec_decode.kernels.nucleus import redraw_outside_nucleus
from vllm_dflash.spec_decode.kernels.steer import steer
from vllm_dflash.spec_decode.rules import Rules
from vllm_dflash.spec_decode.step.interfaces import SamplingSettings


class HostMasks(NamedTuple):
    """`Masks`, as the grammars made them."""

    requests: Sequence[int]  # positions in the batch
    num_nodes: Sequence[int]
    bits: np.ndarray


class Sampler:
    def __init__(
        self, batch: Batch, tree: Tree, rules: Rules, settings: SamplingSettings, max_rows: int
    ) -> None:
        self.batch, self.tree, self.rules, self.settings = batch, tree, rules, settings
        words = -(-batch.vocab_size // 32)
        self._extents = batch.num_fixed.new_zeros(2, batch.max_num_reqs)
        bits = batch.num_fixed.new_zeros(max_rows, words)
        self.masks = Masks(self._extents[0], self._extents[1], bits, words)

    def processes(self, idx_mapping: np.ndarray) -> bool:
        """Whether any of these requests asks for more than a temperature."""
        settings = self.settings
        narrowed = settings.top_k[idx_mapping] < self.batch.vocab_size
        narrowed |= (settings.top_p[idx_mapping] < 1) | (settings.min_p[idx_mapping] > 0)
        narrowed &= settings.temperature[idx_mapping] > 0
        return bool(narrowed.any() or settings.steered[idx_mapping].any())

    def upload(self, masks: HostMasks) -> None:
        extents = np.zeros(self._extents.shape, dtype=np.int32)
        extents[:, masks.requests] = np.cumsum(masks.num_nodes) - masks.num_nodes, masks.num_nodes
        async_tensor_h2d(extents, out=self._extents)
        if len(masks.bits):
            async_tensor_h2d(masks.bits, out=self.masks.bits[: len(masks.bits)])

    def steer(self, raw: Tensor, request: Tensor, node: Tensor, masks_only: bool = False) -> Tensor:
        """Everything that comes before top-k and top-p. Each row is a request's node."""
        state = self.tree, self.batch, self.masks, self.rules
        logits = steer(raw, request, node, *state, masks_only=masks_only)
        if not masks_only:
            apply_min_p(logits, request, self.batch.min_p)
        return logits

    def sample(
        self, raw: Tensor, request: Tensor, node: Tensor, positions: Tensor, processed: bool
    ) -> Tensor:
        batch, fp64 = self.batch, self.settings.fp64_noise
        noise = request, batch.temperature, batch.seeds, positions
        options = dict(apply_temperature=not processed, is_drafting=False, use_fp64=fp64)
        if not processed:
            return gumbel_sample(raw, *noise, **options)
        logits = self.steer(raw, request, node)
        top_k, top_p = (values.index_select(0, request) for values in (batch.top_k, batch.top_p))
        cut = top_k < batch.vocab_size  # vLLM's top-p is quick only on what top-k has left
        logits = apply_top_k_then_p(logits, top_k, torch.where(cut, top_p, 1.0))
        tokens = gumbel_sample(logits, *noise, **options)
        top_p = torch.where(cut, 1.0, top_p)
        redraw_outside_nucleus(tokens, logits, top_p, request, positions, batch, fp64)
        return tokens
