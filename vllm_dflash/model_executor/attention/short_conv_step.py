"""LFM2's convolutions in our forward graphs, on the same state as vLLM's own kernels use."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.abstract import get_kv_cache_checkpoint_alignment
from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_dflash.model_executor.attention.short_conv import AncestryMetadata, ShortConvBackend
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Rows, Verdict
from vllm_dflash.spec_decode.kernels.short_conv import Ancestry, States, trace_ancestry
from vllm_dflash.spec_decode.kernels.short_conv_commit import Layers, commit_states

if TYPE_CHECKING:
    from vllm_dflash.model_executor.runner import Runner


class ShortConvRecurrence:
    def __init__(self, runner: "Runner", batch: Batch, rows: Rows, verdict: Verdict) -> None:
        self.config, self.requests = runner.vllm_config, runner.req_states
        self.batch, self.rows, self.verdict = batch, rows, verdict
        groups = [g for each in runner.attn_groups for g in each if g.backend is ShortConvBackend]
        self.groups = {name: i for i, group in enumerate(groups) for name in group.layer_names}
        layers = [self.config.compilation_config.static_forward_context[n] for n in self.groups]
        caches = [layer.state for layer in layers]
        tables = [runner.block_tables.block_tables[g.kv_cache_group_id].gpu for g in groups]
        assert len({x.stride() for x in caches}) == len({x.stride() for x in tables}) == 1

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=batch.device)

        def upload(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=batch.device)

        owner = runner.model_state
        self.states = States(
            upload([table.data_ptr() for table in tables]),
            tables[0].stride(0),
            groups[0].kv_cache_spec.block_size,
            owner._mamba_state_idx_gpu if owner.prefix_caching else zeros(batch.max_requests),
            owner.num_accepted_tokens_gpu,
        )
        self.layers = Layers(
            owner.inputs,
            upload([cache.data_ptr() for cache in caches]),
            caches[0].stride(),
            upload(list(self.groups.values())),
        )
        tokens, history = owner.inputs.shape[1], layers[0].L_cache - 1
        self.ancestry = Ancestry(zeros(tokens, history), zeros(len(groups), tokens))
        self.chain = torch.arange(verdict.path.shape[1]).to(verdict.path).expand_as(verdict.path)
        self.alignment = get_kv_cache_checkpoint_alignment(self.config)
        self.checkpoints = zeros(batch.max_requests)
        self.has_checkpoints = False
        owner.recurrence = self

    def before(self, state_rows: np.ndarray, fixed: np.ndarray) -> None:
        """Find the places inside prompts at which the prefix cache expects a state."""
        cache = self.config.cache_config
        if self.alignment is None or cache.cache_hit_alignment_tokens is None:
            return
        offsets = np.zeros(self.batch.max_requests, dtype=np.int32)
        done = self.requests.num_computed_prefill_tokens[state_rows]
        (prompts,) = np.nonzero(done < self.requests.prefill_len.np[state_rows])
        offsets[prompts], _ = compute_mamba_prefill_checkpoints(
            (done + fixed)[prompts].tolist(),
            fixed[prompts].tolist(),
            cache.hash_block_size,
            self.states.block_size,
            self.alignment,
            cache.cache_hit_alignment_tokens,
            self.config.num_hash_lookahead_tokens,
        )
        stale, self.has_checkpoints = self.has_checkpoints, bool(offsets.any())
        if stale or self.has_checkpoints:
            async_tensor_h2d(offsets, out=self.checkpoints)

    def metadata(self, tokens: int, tree: bool) -> dict[str, Any]:
        rows, ancestry = self.rows, self.ancestry
        parents = rows.source if tree else None  # vLLM's own step lays out none
        batch = self.batch.row[: self.batch.max_requests], rows.query_start
        trace_ancestry(ancestry, self.states, *batch, rows.positions[:tokens], parents)
        return {
            name: AncestryMetadata(ancestry.sources, ancestry.blocks[group], inputs)
            for (name, group), inputs in zip(self.groups.items(), self.layers.inputs, strict=True)
        }

    def commit(self, requests: int) -> None:
        self._commit(self.verdict.path, self.verdict.num_sampled[:requests])

    def commit_chains(self, num_sampled: Tensor) -> None:
        """After vLLM's own step has replayed one of our forward graphs."""
        self._commit(self.chain, num_sampled)

    def _commit(self, paths: Tensor, num_sampled: Tensor) -> None:
        batch, rows = self.batch, self.rows
        commit_states(
            self.layers, self.ancestry, self.states, batch.row[: len(num_sampled)],
            rows.query_start, rows.positions, batch.fixed, paths, num_sampled, self.checkpoints,
        )  # fmt: skip
