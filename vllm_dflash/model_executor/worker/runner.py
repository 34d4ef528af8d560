"""Our model runner: puts the parts together as vLLM starts, and sends each step down its path."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed.kv_transfer import has_kv_transfer_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_dflash.compat import drain_transfers, record_graphs, start_compiling_top_k
from vllm_dflash.model_executor import patches
from vllm_dflash.model_executor.attention.graphs import building_backends
from vllm_dflash.model_executor.attention.splits import limit_splits
from vllm_dflash.model_executor.messages import ORDER, DraftTree, Order
from vllm_dflash.model_executor.models.hybrids.recurrence import RecurrentState
from vllm_dflash.model_executor.models.hybrids.stock_rollback import adapt_builders
from vllm_dflash.model_executor.sizes import fallback_drafts, largest_batch
from vllm_dflash.model_executor.worker.captured.handover import Handover
from vllm_dflash.model_executor.worker.captured.run import CapturedRun
from vllm_dflash.model_executor.worker.captured.target import TargetModel
from vllm_dflash.model_executor.worker.captured.transfer import Transfer
from vllm_dflash.model_executor.worker.delegated import Delegated
from vllm_dflash.model_executor.worker.fallback.drafts import ChainDrafts
from vllm_dflash.model_executor.worker.fallback.graphs import SpareGraphs, plan_graphs_per_width
from vllm_dflash.model_executor.worker.fallback.memory import LogitsBlock
from vllm_dflash.model_executor.worker.fallback.run import Fallback
from vllm_dflash.model_executor.worker.fallback.sampler import MatchingSampler
from vllm_dflash.model_executor.worker.fallback.shared_graphs import SharedGraphs
from vllm_dflash.model_executor.worker.limits import find_limits
from vllm_dflash.model_executor.worker.output import LateDraft, PendingOutput
from vllm_dflash.model_executor.worker.parts import Parts, make_parts
from vllm_dflash.model_executor.worker.speculator import DrafterSpeculator, StandIn
from vllm_dflash.model_executor.worker.tally import Tally
from vllm_dflash.model_executor.worker.warm_up import compile_threads, run_once
from vllm_dflash.settings import SETTINGS
from vllm_dflash.spec_decode.chunks import MOST_LOGITS
from vllm_dflash.spec_decode.kernels.background import BackgroundCompiler
from vllm_dflash.spec_decode.policy import make_policy
from vllm_dflash.spec_decode.policy.plan import Mode
from vllm_dflash.spec_decode.step.graphs import Graphs
from vllm_dflash.spec_decode.step.logprobs import compile_logprobs
from vllm_dflash.spec_decode.step.step import CapturedStep


class Runner(GPUModelRunner):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.settings = SETTINGS.of(vllm_config.speculative_config)
        self.tally = Tally()
        patches.verify_in_chunks_of(4 * MOST_LOGITS)
        self.logits_block = LogitsBlock(vllm_config, fallback_drafts(vllm_config), device)
        self.parts: Parts | None = None  # None if we add nothing to the drafts of vLLM's speculator
        self.compiler = BackgroundCompiler(compile_threads())
        # These exist as long as the cache does. An engine may have no captured step.
        self.step: CapturedStep | None = None
        self.target: TargetModel | None = None
        self.handover: Handover | None = None
        self.fallback: Fallback | None = None
        self.graphs = Graphs()
        # Between `execute_model` and `sample_tokens`.
        self.order: Order | None = None
        self.run: CapturedRun | None = None

    # Start-up, in order.

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.device.type == "cuda":  # the emulator compiles nothing
            compile_logprobs(self.vocab_size, self.dtype, self.device)
        speculator = self.speculator
        if isinstance(speculator, StandIn):
            patches.share_workspace_with_drafter(self)
        elif not isinstance(speculator, Delegated):
            return
        elif type(self.rejection_sampler) is not RejectionSampler:  # the model brought its own
            self.settings = replace(self.settings, copy=False)
            return
        speculator.listener = self
        self.parts = make_parts(self, speculator, self.settings)
        matching = MatchingSampler(self.sampler, self.speculative_config, self.device)
        patches.replace_part(self, "rejection_sampler", matching)

    def profile_run(self, *args: Any, **kwargs: Any) -> None:
        if self.device.type == "cuda" and self.compiler.enabled:
            start_compiling_top_k(self.compiler.start, self.vocab_size, self.device)
        super().profile_run(*args, **kwargs)
        # vLLM's own profile verifies no drafts. A step holds its hidden states beside their logits.
        states = set(self.parts.hidden_states) if self.parts else ()
        self.logits_block.make(beside=self.max_num_tokens * sum(each[0].nbytes for each in states))

    def profile_drafter(self, aux_hidden_states: list[Tensor]) -> None:
        """Compile the drafter, and show vLLM the memory that a long prompt needs in it."""
        assert self.parts is not None
        drafting = self.parts.drafting
        drafting.idle()
        drafting.learn(torch.cat(aux_hidden_states, dim=-1), self.input_buffers.query_start_loc)
        if self.settings.depth:
            num_reqs = largest_batch(self.vllm_config)
            if self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
                num_reqs = min(num_reqs, 2)  # a large batch's memory is counted with its graph
            with self.compiler.empty_batch():
                drafting.propose(num_reqs, Mode(self.settings.depth))

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        with building_backends(self.vllm_config, self.settings):
            super().initialize_kv_cache(*args, **kwargs)
        adapt_builders(self.attn_groups)
        limit_splits(chain(*self.attn_groups, *getattr(self.speculator, "attn_groups", ())))
        self.limits = limits = find_limits(self, self.settings)
        self.policy = make_policy(self.settings.options, limits)  # asked only what to capture
        if isinstance(self.speculator, DrafterSpeculator):
            self.speculator.cache.bind(self.speculator.attn_groups, self.block_tables)
        recurrence = drafts = None
        late_draft = LateDraft()
        if parts := self.parts:
            drafting = parts.drafting
            if isinstance(self.model_state, RecurrentState):
                recurrence = self.model_state.make_recurrence(self, drafting.batch)
            if limits.token_sizes:
                self.target = TargetModel(self, drafting.batch, limits, recurrence)
                self.step = CapturedStep(
                    self.target, drafting, parts.sampler, parts.hidden_states, limits
                )
                self.graphs = self.step.graphs
                if isinstance(self.speculator, Delegated):
                    self.handover = Handover(self, self.speculator, self.step, late_draft)
            drafts = ChainDrafts(self, drafting, limits, self.graphs, parts.hidden_states.aux)
        self._plan_fallback_graphs()
        self.fallback = Fallback(self, limits, self.logits_block, drafts, recurrence, late_draft)

    def _plan_fallback_graphs(self) -> None:
        if self.limits.portable and self.dp_size == 1:  # ranks must replay the same graphs
            patches.replace_part(self, "cudagraph_manager", SpareGraphs(self, self.policy.widths()))
        elif self.step and self.target:
            shared = SharedGraphs(self, self.step, self.target.ranks)
            patches.replace_part(self, "cudagraph_manager", shared)
        else:
            plan_graphs_per_width(self, self.policy.widths())

    def capture_graphs(self) -> None:
        assert self.fallback is not None and self.fallback.drafts is not None
        drafts = self.fallback.drafts
        drafts.drafting.idle()
        if self.step:
            calls = self.step.calls(self.policy)
        else:  # a captured step's calls include these
            calls = drafts.drafting.calls(self.limits, self.policy.modes)
        if self.handover:
            calls = chain(calls, [(self.handover.stage,)])
        listed = [*calls, *drafts.calls()]  # the largest of a kind first: the rest reuse its memory
        warm_up = partial(run_once, listed, self.compiler, self.device)
        graphs = record_graphs(listed, self.vllm_config, self.device, warm_up)
        self.graphs.captured = dict(zip(listed, graphs, strict=True))

    def profile_cudagraph_memory(self) -> int:
        try:
            return super().profile_cudagraph_memory()
        finally:
            self._forget_cache()
            if isinstance(self.speculator, DrafterSpeculator):
                self.speculator.cache.groups.clear()
            torch.accelerator.empty_cache()

    def _forget_cache(self) -> None:
        self.step = self.target = self.handover = self.fallback = self.run = None
        self.graphs = Graphs()

    def spare_graphs(self) -> str | None:
        """What the portable path's extra graphs have cost."""
        manager = self.cudagraph_manager
        return manager.describe() if isinstance(manager, SpareGraphs) else None

    def shutdown(self) -> None:
        self._forget_cache()
        self.parts = None
        super().shutdown()

    # A step.

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self.order = order = ORDER.get(scheduler_output)
        connected = order is not None and has_kv_transfer_group()
        if order and connected and self.parts:
            drain_transfers(self.kv_connector, scheduler_output, stock_step=not order.captured)
        if order is None or not order.captured:
            if self.fallback:
                scheduler_output = self.fallback.begin(scheduler_output, order)
            return super().execute_model(scheduler_output, *args, **kwargs)
        assert self.step is not None and self.target is not None
        self.finish_requests(scheduler_output)
        self.free_states(scheduler_output)
        self.add_requests(scheduler_output)
        self.update_requests(scheduler_output)
        if self.encoder_cache is not None:
            for req_id, updates in scheduler_output.encoder_input_updates.items():
                self.encoder_cache.update_encoder_inputs(req_id, updates)
        self.block_tables.apply_staged_writes()
        transfer = Transfer(self, scheduler_output) if connected else None
        self.run = CapturedRun(
            self.step,
            self.target,
            self.req_states,
            scheduler_output,
            order,
            transfer,
            self.handover,
        )
        self.run.launch()
        return None

    @torch.inference_mode()
    def trees_for_grammars(self, forced: dict[str, list[int]]) -> dict[str, DraftTree]:
        assert self.run is not None
        return self.run.trees(forced)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> AsyncModelRunnerOutput | None:
        run = self.run
        self.run = None
        if run:
            pending = run.finish(grammar_output)
            self.eplb.step()  # as vLLM does after its own
        elif self.fallback and self.execute_model_state is not None:
            batch = self.execute_model_state.input_batch
            pending = self.fallback.report(super().sample_tokens(grammar_output), batch)
        else:
            return None
        if (order := self.order) is None:
            return pending
        return PendingOutput(lambda: self.tally.count(order, pending.get_output()), pending)

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        if self.parts and (new := scheduler_output.scheduled_new_reqs):
            self.parts.admit(new, self.req_states.req_id_to_index)

    # The points of vLLM's own step at which the fallback has a say.

    def gather_batch_req_state(self, scheduler_output: SchedulerOutput, *args: Any) -> Any:
        with patches.drafts_sorted_first(self):
            state, uniform = super().gather_batch_req_state(scheduler_output, *args)
        if self.fallback:
            uniform = self.fallback.before_dispatch(scheduler_output, state, uniform)
        return state, uniform

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, state: BatchReqState, shape: Any, *args: Any
    ) -> InputBatch:
        assert self.fallback is not None
        prepare = partial(super().prepare_inputs, scheduler_output, state, shape, *args)
        return self.fallback.prepare_inputs(prepare, scheduler_output, state, shape.cg_mode)

    def sample(self, hidden_states: Tensor, input_batch: InputBatch, *args: Any) -> Any:
        assert self.fallback is not None
        sample = partial(super().sample, hidden_states, input_batch, *args)
        return self.fallback.sample(sample, input_batch)

    def _get_num_drafted_and_verified(self, input_batch: InputBatch) -> Any:
        return (None, None) if self.parts else super()._get_num_drafted_and_verified(input_batch)

    def commit_fallback(
        self, aux_hidden_states: list[Tensor], num_tokens: int, num_sampled: Tensor, metadata: Any
    ) -> None:
        assert self.fallback is not None
        speculator = self.speculator
        layers = speculator.cache.layers if isinstance(speculator, DrafterSpeculator) else ()
        self.fallback.commit(aux_hidden_states, num_tokens, num_sampled, metadata, layers)
