"""What the contract test cannot work out from the source."""

GPU = "vllm.v1.worker.gpu"
ATTENTION = "vllm.model_executor.layers.attention.Attention"
FLASH, TRITON = "vllm.v1.attention.backends.flash_attn", "vllm.v1.attention.backends.triton_attn"
CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base.KVConnectorBase_V1"
GROUP = "vllm.v1.worker.utils.AttentionGroup"
RUNNER = f"{GPU}.model_runner.GPUModelRunner"
SHAPE = f"{GPU}.cudagraph_utils.BatchExecutionDescriptor"
SPECULATORS = f"{GPU}.spec_decode.speculator_config"
DFLASH = "vllm.model_executor.models.qwen3_dflash.DFlashQwen3ForCausalLM"
DRAFTERS = "vllm_dflash.model_executor.models.drafters"
LATENT = "vllm.model_executor.layers.attention.mla_attention.MLAAttention"
SPARSE = "vllm.models.deepseek_v32"
LFM2 = "vllm_dflash.model_executor.models.hybrids.lfm"

# By module of ours: the class of an expression that has no annotation, or too wide a one.
# What the code does with that expression is then checked like anything else.
HINTS = {
    "compat": {
        "scheduled": "vllm.v1.core.sched.output.SchedulerOutput",
        "hooks": f"{GPU}.kv_connector.KVConnector",
    },
    "emulator.sparse": {
        "batch": "vllm.v1.attention.backends.mla.flashattn_mla_sparse.FlashAttnMLASparseMetadata",
        "by_layer[name]": "vllm.v1.attention.backends.mla.indexer.DeepseekV32IndexerMetadata",
    },
    "model_executor.attention.backends": {"layer": ATTENTION},
    "model_executor.attention.draft_cache": {"model": DFLASH},
    "model_executor.attention.key_value.flash": {
        "layer": ATTENTION,
        "layer.impl": f"{FLASH}.FlashAttentionImpl",
        "metadata": f"{FLASH}.FlashAttentionMetadata",
    },
    "model_executor.attention.key_value.layout": {
        "impl": f"{FLASH}.FlashAttentionImpl",
        "layer": ATTENTION,
    },
    "model_executor.attention.key_value.triton": {"impl": f"{TRITON}.TritonAttentionImpl"},
    "model_executor.attention.latent.layout": {"layer": LATENT},
    "model_executor.attention.latent.sparse.selection": {
        "layer": f"{SPARSE}.attention.DeepseekV32Attention",
        "stock": f"{SPARSE}.attention.DeepseekV32Attention",
        "indexer": f"{SPARSE}.attention.DeepseekV32Indexer",
    },
    "model_executor.attention.target_cache": {"group": GROUP},
    "model_executor.config.speculator": {
        "Stock": f"{SPECULATORS}.SpeculatorConfig",
        "stock": f"{SPECULATORS}.SpeculatorConfig",
    },
    "model_executor.worker.fallback.connector": {"layer": ATTENTION},
    "model_executor.scheduler.grammars.masks": {
        "grammar": "vllm.v1.structured_output.backend_types.StructuredOutputGrammar"
    },
    "model_executor.worker.captured.lora": {
        "self.punica": "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU",
        "meta": "vllm.lora.ops.triton_ops.lora_kernel_metadata.LoRAKernelMeta",
    },
    "model_executor.connectors": {"kind": CONNECTOR},
    "model_executor.metrics": {"stock": "vllm.v1.metrics.loggers.PrometheusStatLogger"},
    "model_executor.models.hybrids.lfm.recurrence": {
        "owner": f"{LFM2}.state.ShortConvModelState",
        "self.owner": f"{LFM2}.state.ShortConvModelState",
        "layers[0]": f"{LFM2}.conv.WindowedShortConv",
    },
    "model_executor.models.hybrids.stock_rollback": {"group": GROUP},
    "model_executor.patches.engine_core": {
        "scheduler": "vllm_dflash.model_executor.scheduler.scheduler.Scheduler",
        "self": "vllm.v1.engine.core.EngineCore",
        "stats": "vllm.v1.metrics.stats.SchedulerStats",
    },
    "model_executor.patches.layers": {
        "builder": f"{FLASH}.FlashAttentionMetadataBuilder",
        "latent": "vllm.v1.attention.backends.mla.flashattn_mla.FlashAttnMLAMetadataBuilder",
        "builder_class": f"{FLASH}.FlashAttentionMetadataBuilder",
        "common_attn_metadata": "vllm.v1.attention.backend.CommonAttentionMetadata",
        "compilation": "vllm.config.CompilationConfig",
        "manager": "vllm.lora.model_manager.LoRAModelManager",
    },
    "model_executor.patches.runner": {
        "compilation": "vllm.config.CompilationConfig",
        "connector": CONNECTOR,
        "graphs": f"{GPU}.cudagraph_utils.CudaGraphManager",
        "other": f"{GPU}.cudagraph_utils.CudaGraphManager",
        "runner": RUNNER,
    },
    "model_executor.patches.start_up": {
        "self": "vllm.EngineArgs vllm.v1.metrics.loggers.StatLoggerManager"
    },
    "model_executor.worker.captured.rules": {
        "self.bias": f"{GPU}.sample.logit_bias.LogitBiasState",
        "self.penalties": f"{GPU}.sample.penalties.PenaltiesState",
        "self.bad_words": f"{GPU}.sample.bad_words.BadWordsState",
    },
    "model_executor.worker.runner": {"shape": SHAPE},
    "model_executor.scheduler.scheduler": {"self.executor": "vllm.v1.executor.abstract.Executor"},
    "model_executor.worker.speculator": {
        "target": "vllm.model_executor.models.interfaces.SupportsEagle3",
    },
    "model_executor.models.drafters.dflash": {
        "stock": f"{GPU}.spec_decode.dflash.config.DFlashSpeculatorConfig"
    },
    "model_executor.worker.captured.transfer": {"layer": ATTENTION, "self.connector": CONNECTOR},
    "spec_decode.proposers.base": {"self.model": DFLASH},
    "spec_decode.proposers.dflash": {"self.model": DFLASH},
    "spec_decode.proposers.dflash2": {
        "self.model": f"{DRAFTERS}.lenient.DFlash2 {DRAFTERS}.lenient.DSpine "
        f"{DRAFTERS}.lenient.LiLiCorr",
        "self.model.model": "vllm.model_executor.models.qwen3_dflash2.DFlash2Qwen3Model "
        "vllm.model_executor.models.lilicorr.LiLiCorr",
    },
    "spec_decode.proposers.dspark": {
        "self.model": f"{DRAFTERS}.recurrent_markov.RecurrentDSparkForCausalLM"
    },
    "spec_decode.proposers.eagle": {
        "self.model": "vllm.model_executor.models.llama_eagle3.Eagle3LlamaForCausalLM"
    },
    "spec_decode.proposers.shared_choice": {
        "self.model.model": f"{SPARSE}.nvidia.mtp.DeepseekV32MultiTokenPredictor"
    },
}

# Members that vLLM makes or looks up by name, and the module that must still have that name.
MENTIONED = {
    **dict.fromkeys(
        ["_q_scale", "_k_scale", "_v_scale"], "vllm.model_executor.layers.attention.attention"
    ),
    "causal_builder": "vllm.v1.attention.backends.composite",
    "get_model_state_cls": f"{GPU}.model_states",
    "layers": "vllm.model_executor.models.interfaces",
    "graph_pool_handle": "vllm.platforms.interface",
}

# Where the bases of vLLM's classes come from, if not from vLLM.
FOREIGN_BASES = {
    "ArgumentParser": "argparse",
    "BaseModel": "pydantic",
    "Enum": "enum",
    "Logger": "logging",
    "Module": "torch.nn",
}

# Members that we add to vLLM's objects, and the parameter that a layer registers as it is built.
NOT_THEIRS = {"gate", "joint_proj", "stock", "stock_speculator_class", "weight"}

# Where an override has its own name for a parameter, which vLLM passes by position.
RENAMED = {
    ("prepare_inputs", "state"): "batch_req_state",
    ("prepare_inputs", "shape"): "batch_desc",
    ("_update_after_schedule", "output"): "scheduler_output",
}
