"""Our model runner: puts its parts together as vLLM loads, profiles and captures."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.attn_utils import get_attn_cg_support
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_dflash.model_executor.attention.recurrent import adapt_builders
from vllm_dflash.model_executor.dispatcher import Dispatcher
from vllm_dflash.model_executor.drafting import Drafting
from vllm_dflash.model_executor.forward import SharedGraphs
from vllm_dflash.model_executor.general import GeneralStep
from vllm_dflash.model_executor.graphs import Graphs
from vllm_dflash.model_executor.limits import find_limits
from vllm_dflash.model_executor.sampling import MatchingSampler, compile_logprobs
from vllm_dflash.model_executor.sizes import largest_batch
from vllm_dflash.model_executor.speculator import CopySpeculator, DrafterSpeculator
from vllm_dflash.model_executor.step import CapturedStep
from vllm_dflash.settings import settings_of
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.policy import make_policy
from vllm_dflash.spec_decode.policy.plan import Mode


class Runner(Dispatcher):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        settings = settings_of(vllm_config)
        assert settings is not None
        self.settings = settings
        self.drafting: Drafting | None = None  # None while vLLM's own speculator drafts

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.device.type == "cuda":  # the emulator compiles nothing
            compile_logprobs(self.vocab_size, self.dtype, self.device)
        speculator, settings, spec = self.speculator, self.settings, self.speculative_config
        if not isinstance(speculator, CopySpeculator):
            return
        assert self.sampler is not None and spec is not None
        # The target's graphs are captured along with the drafter's, and must not get a second
        # workspace. One is enough: the two never run at once.
        self._draft_workspace_lane = 0
        self.rejection_sampler = MatchingSampler(self.sampler, spec, self.device)
        states = self.req_states
        batch = Batch(states.num_computed_tokens.gpu, states.all_token_ids.gpu, self.vocab_size)
        samples = settings.options.policy == "auto" or spec.draft_sample_method == "probabilistic"
        self.drafting = Drafting(
            batch,
            speculator.make_proposer(batch),
            states.draft_tokens,
            self.sampler.sampling_states,
            block=settings.block,
            copy=settings.copy,
            follow_noise=samples and not self.model_config.use_fp64_gumbel,
            whole_trees=settings.options.tree != "auto",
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
                self.speculator.cache.groups.clear()
            torch.accelerator.empty_cache()

    def _profile(self, features: list[Tensor]) -> None:
        """Compile the drafter, and show vLLM the memory that a long prompt needs in it."""
        assert self.drafting is not None
        self.drafting.idle()
        self.drafting.learn(torch.cat(features, dim=-1), self.input_buffers.query_start_loc)
        if self.settings.depth:
            requests = largest_batch(self.vllm_config)
            if self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
                requests = min(requests, 2)  # a large batch's memory is counted with its graph
            self.drafting.draft(requests, Mode(self.settings.depth))

    def _commit(self, features: list[Tensor], batch: InputBatch, num_sampled: Tensor) -> None:
        assert self.general is not None
        self.general.commit(features, batch.num_tokens, num_sampled)

    def shutdown(self) -> None:
        self.step = self.general = self.drafting = None
        super().shutdown()
