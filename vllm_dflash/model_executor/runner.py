"""vLLM's model runner, running each step as the scheduler's order says."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.attn_utils import get_attn_cg_support
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

from vllm_dflash.model_executor.attention.recurrent import adapt_builders
from vllm_dflash.model_executor.drafting import Drafting
from vllm_dflash.model_executor.forward import SharedGraphs
from vllm_dflash.model_executor.general import GeneralStep, trimmed
from vllm_dflash.model_executor.graphs import Graphs
from vllm_dflash.model_executor.limits import find_limits
from vllm_dflash.model_executor.messages import Order, order_of
from vllm_dflash.model_executor.output import Measures, PendingOutput, Span, extend_output, mark
from vllm_dflash.model_executor.sampling import MatchingSampler
from vllm_dflash.model_executor.speculator import CopySpeculator, DrafterSpeculator
from vllm_dflash.model_executor.step import CapturedStep
from vllm_dflash.model_executor.tally import Tally
from vllm_dflash.settings import settings_of
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.policy import make_policy
from vllm_dflash.spec_decode.policy.plan import Mode


class Runner(GPUModelRunner):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        settings = settings_of(vllm_config)
        assert settings is not None
        self.settings = settings
        self.tally = Tally()
        # The first two stay None while vLLM's own speculator drafts.
        self.drafting: Drafting | None = None
        self.general: GeneralStep | None = None
        self.step: CapturedStep | None = None
        # The step between `execute_model` and `sample_tokens`.
        self.order: Order | None = None
        self.pending: PendingOutput | None = None
        self.marks: list[torch.Event] = []
        self.forecast: np.ndarray | None = None
        self.missed_graph = False
        self.late_draft: Span | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        speculator, settings, spec = self.speculator, self.settings, self.speculative_config
        if not isinstance(speculator, CopySpeculator):
            return
        assert self.sampler is not None and spec is not None
        self.rejection_sampler = MatchingSampler(self.sampler, spec, self.device)
        states = self.req_states
        batch = Batch(states.num_computed_tokens.gpu, states.all_token_ids.gpu, self.vocab_size)
        samples = settings.options.policy == "auto" or spec.draft_sample_method == "probabilistic"
        self.drafting = Drafting(
            batch,
            speculator.make_proposer(batch),
            states.draft_tokens,
            self.sampler.sampling_states,
            block=settings.drafter is None or settings.drafter.block,
            copy=settings.copy,
            follow_noise=samples and not self.model_config.use_fp64_gumbel,
        )
        speculator.on_capture, speculator.on_commit = self._capture, self._commit
        speculator.on_profile = self._profile

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        adapt_builders(self.attn_groups)
        self.limits = find_limits(self)
        self.menu = make_policy(self.settings.options, self.limits)  # asked only what to capture
        speculator = self.speculator
        if isinstance(speculator, DrafterSpeculator):
            speculator.cache.bind(speculator.attn_groups, self.block_tables)
        if self.drafting is not None:
            assert isinstance(speculator, CopySpeculator)
            graphs = Graphs(self.vllm_config, self.device)
            width = speculator.feature_width(self.model, self.model_config.get_hidden_size())
            self.general = GeneralStep(self, self.drafting, self.limits, graphs, width)
            if self.limits.token_sizes:
                self.step = CapturedStep(self, self.drafting, self.general)
                self.cudagraph_manager = SharedGraphs(self.step.forward, graphs)
                return
        self._plan_graphs_per_width()

    def _plan_graphs_per_width(self) -> None:
        config, widths = self.vllm_config, self.menu.widths()
        # Data-parallel ranks choose their own widths, so they need graphs that take any.
        support = get_attn_cg_support(self.attn_groups, config).min_cg_support
        ragged = self.dp_size > 1 and support == AttentionCGSupport.ALWAYS
        self.cudagraph_manager = ModelCudaGraphManager(
            config,
            self.device,
            self.compilation_config.cudagraph_mode,
            {self.decode_query_len: self.max_num_reqs} if ragged else widths,
            lora_capture_cases=self.lora_capture_cases,
            varlen_decode=ragged,
            ubatch_runner=self.ubatch_runner,
        )
        speculator: Any = self.speculator
        if (first := getattr(speculator, "prefill_cudagraph_manager", None)) is not None:
            # Its first pass runs over the target's rows.
            lens = self.cudagraph_manager.decode_max_reqs
            speculator.prefill_cudagraph_manager = type(first)(
                config, self.device, first.cudagraph_mode, lens, varlen_decode=ragged
            )

    def _capture(self) -> None:
        assert self.general is not None
        self.general.graphs.capture((self.step or self.general).calls(self.menu))

    def profile_cudagraph_memory(self) -> int:
        try:
            return super().profile_cudagraph_memory()
        finally:  # they point into a cache that is gone
            self.step = self.general = None
            if isinstance(self.speculator, DrafterSpeculator):
                self.speculator.cache.bind([], self.block_tables)
            torch.accelerator.empty_cache()

    def _profile(self, features: list[Tensor]) -> None:
        """Compile the drafter, and show vLLM the memory that a long prompt needs in it."""
        assert self.drafting is not None
        self.drafting.idle()
        self.drafting.learn(torch.cat(features, dim=-1), self.input_buffers.query_start_loc)
        if self.settings.depth:
            requests = self.scheduler_config.max_num_active_seqs or self.max_num_reqs
            self.drafting.draft(min(requests, 2), Mode(self.settings.depth))

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self.order = order = order_of(scheduler_output)
        if order is not None and order.captured:
            assert self.step is not None
            self.finish_requests(scheduler_output)
            self.free_states(scheduler_output)
            self.add_requests(scheduler_output)
            self.update_requests(scheduler_output)
            self.block_tables.apply_staged_writes()
            self.pending = self.step.run(scheduler_output, order)
            return None
        if order is not None:
            scheduler_output = trimmed(scheduler_output, order.plan.width)
        return super().execute_model(scheduler_output, *args, **kwargs)

    def gather_batch_req_state(self, *args: Any) -> Any:
        # vLLM sorts a prompt chunk of the full width ahead of requests that verify no drafts.
        # Mamba-like layers then take those for prompts too, and do not roll them back.
        width, self.decode_query_len = self.decode_query_len, 1
        try:
            return super().gather_batch_req_state(*args)
        finally:
            self.decode_query_len = width

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, state: BatchReqState, shape: Any, *args: Any
    ) -> InputBatch:
        self.marks = [mark()]
        self.missed_graph = shape.cg_mode != CUDAGraphMode.FULL
        self.forecast = self.general.draft(state, self.order) if self.general else None
        self.marks.append(mark())
        batch = super().prepare_inputs(scheduler_output, state, shape, *args)
        if self.general and scheduler_output.has_structured_output_spec_decode:
            drafts = self.req_states.draft_tokens[batch.idx_mapping]
            self.draft_tokens_handler.set_draft_tokens(batch, drafts)
        return batch

    def sample(self, *args: Any) -> Any:
        sampled = super().sample(*args)
        self.marks.append(mark())
        return sampled

    def _get_num_drafted_and_verified(self, input_batch: InputBatch) -> Any:
        return (None, None) if self.general else super()._get_num_drafted_and_verified(input_batch)

    def _commit(self, features: list[Tensor], batch: InputBatch, num_sampled: Tensor) -> None:
        assert self.general is not None
        self.general.commit(features, batch.num_tokens, num_sampled)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        pending, self.pending = self.pending or self._sample_general(grammar_output), None
        if pending is None or (order := self.order) is None:
            return pending
        return PendingOutput(lambda: self.tally.count(order, pending.get_output()), pending)

    def _sample_general(self, grammar_output: GrammarOutput | None) -> PendingOutput | None:
        if self.execute_model_state is None:
            return None
        drafts = self.execute_model_state.input_batch.num_draft_tokens_per_req
        stock: Any = super().sample_tokens(grammar_output)
        started, drafted, sampled = self.marks
        draft: Span | None = Span(started, drafted)
        if self.general is None:  # waiting for this step's drafter would hold up its output
            draft, self.late_draft = self.late_draft, Span(sampled, mark())
        measures = Measures(draft, Span(drafted, sampled), self.missed_graph, self.forecast)
        limits = self.limits if self.order is None else None

        def finish() -> ModelRunnerOutput:
            output = extend_output(stock.get_output())
            output.report, output.limits = measures.read(), limits
            if output.num_verified_tokens_per_req is None:
                counts = [0] * len(output.req_ids) if drafts is None else drafts.tolist()
                output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = counts
            return output

        return PendingOutput(finish, stock)

    def shutdown(self) -> None:
        self.step = self.general = self.drafting = None
        super().shutdown()
