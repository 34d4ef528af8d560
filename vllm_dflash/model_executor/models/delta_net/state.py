"""The gated delta nets on vLLM's own step, which the fallback takes."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.utils import AttentionGroup

from vllm_dflash.model_executor.messages import Order
from vllm_dflash.model_executor.models.delta_net.backend import DeltaNetBackend
from vllm_dflash.model_executor.models.delta_net.mrope import Mrope
from vllm_dflash.model_executor.models.delta_net.nets import DeltaNets
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.kernels.delta_routes import NARROW, WIDE


class DeltaNetModelState(DefaultModelState):
    """Not vLLM's state for hybrids, which moves states between blocks: our commit does that."""

    batch: Batch  # the runner sets it, and uploads it before each real step

    def __init__(self, vllm_config: VllmConfig, model: nn.Module, *args: Any) -> None:
        super().__init__(vllm_config, model, *args)
        self.nets = DeltaNets(vllm_config, model.delta_nets(), self.device)  # type: ignore[operator]
        self.real = False  # the coming forward pass is not one of vLLM's dummy runs

    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, block_tables: BlockTables
    ) -> None:
        self.nets.bind(kv_cache_config, block_tables)
        self.mrope = Mrope(self.rope_state) if self.rope_state else None

    def narrowed(self, order: Order, num_drafting: int) -> Order:
        """With a narrower plan, if the layers could not keep all its rows."""
        if num_drafting * order.plan.width <= self.nets.capacity:
            return order
        width = self.nets.capacity // num_drafting
        plan = replace(order.plan, width=width, rows=width * len(order.load.requests))
        return replace(order, plan=plan)

    def expect(
        self, scheduled: SchedulerOutput, requests: RequestState, step: BatchReqState
    ) -> None:
        """The fallback is about to run this step."""
        self.real = True
        batch = step.req_ids, step.idx_mapping_np, step.num_scheduled_tokens
        self.nets.find_checkpoints(scheduled, requests, *batch)

    def prepare_attn(
        self,
        input_batch: InputBatch,
        cudagraph_mode: CUDAGraphMode,
        block_tables: tuple[Tensor, ...],
        slot_mappings: Tensor,
        attn_groups: list[list[AttentionGroup]],
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        others = [[g for g in each if g.backend is not DeltaNetBackend] for each in attn_groups]
        metadata = super().prepare_attn(
            input_batch, cudagraph_mode, block_tables, slot_mappings, others, *args, **kwargs
        )
        num_reqs, self.real = input_batch.num_reqs * self.real, False
        longest = int(input_batch.num_scheduled_tokens.max())
        return metadata | self.nets.metadata(
            self.batch,
            input_batch.query_start_loc[: num_reqs + 1],
            input_batch.num_tokens_after_padding,
            longest if longest <= NARROW else WIDE,  # a third tile would compile while serving
        )

    def postprocess_state(self, idx_mapping: Tensor, num_sampled: Tensor, *args: Any) -> None:
        self.nets.commit(num_sampled[: len(idx_mapping)])
