"""Every place where we change vLLM for want of a hook. Each checks what it replaces, and leaves
other methods as they were. vLLM loads this in every process, so its imports are in the functions.
"""

from vllm_dflash.model_executor.patches.engine_core import (
    SWITCH,
    add_switch,
    lend_executor,
    never_pad_prompts,
    spare_table,
)
from vllm_dflash.model_executor.patches.layers import (
    before_each_build,
    before_each_latent_decode,
    capture_metadata_with,
    capture_only_uniform_batches,
    change_class,
    forget_lora_mapping,
    keeping_whole_graphs,
    limit_flash_splits,
    replace_delta_rule,
    triton_where_refused,
)
from vllm_dflash.model_executor.patches.runner import (
    add_graphs,
    drafts_sorted_first,
    graph_sizes,
    layers_unseen_by,
    name_drafter_for_nixl,
    replace_part,
    share_workspace_with_drafter,
)
from vllm_dflash.model_executor.patches.sampling import verify_in_chunks_of
from vllm_dflash.model_executor.patches.start_up import (
    allow_speculators_checkpoints,
    declare_variable,
    finish_engine_configs_with,
    forget_model_classes,
    refuse_method,
    warn_of_method,
)

__all__ = [
    "SWITCH",
    "add_graphs",
    "add_switch",
    "allow_speculators_checkpoints",
    "before_each_build",
    "before_each_latent_decode",
    "capture_metadata_with",
    "capture_only_uniform_batches",
    "change_class",
    "declare_variable",
    "drafts_sorted_first",
    "finish_engine_configs_with",
    "forget_lora_mapping",
    "forget_model_classes",
    "graph_sizes",
    "keeping_whole_graphs",
    "layers_unseen_by",
    "lend_executor",
    "limit_flash_splits",
    "name_drafter_for_nixl",
    "never_pad_prompts",
    "refuse_method",
    "replace_delta_rule",
    "replace_part",
    "share_workspace_with_drafter",
    "spare_table",
    "triton_where_refused",
    "verify_in_chunks_of",
    "warn_of_method",
]
