"""Changes to a model's layers and their attention back ends."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm_dflash.model_executor.patches.checks import MARK, expect, replace_member, unknown


def change_class(instance: Any, subclass: type) -> None:
    """For the layers, attention implementations and other parts that vLLM builds by itself."""
    if type(instance) not in subclass.__bases__:
        raise unknown(type(instance), f"as the base of {subclass.__qualname__}")
    instance.__class__ = subclass


@contextmanager
def triton_where_refused() -> Iterator[None]:
    """A layer built meanwhile takes Triton's back end if vLLM finds the named one invalid for it.

    Only vLLM's selector sees all that decides this: the card, sinks, scales, the cache's type.
    """
    from vllm.config import get_current_vllm_config, replace, set_current_vllm_config
    from vllm.model_executor.layers.attention import attention
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    original = expect(attention, "get_attn_backend", Callable)

    def select(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except ValueError:
            config = copy.copy(get_current_vllm_config())
            triton = AttentionBackendEnum.TRITON_ATTN
            config.attention_config = replace(config.attention_config, backend=triton)
            with set_current_vllm_config(config):
                return original(*args, **kwargs)

    attention.get_attn_backend = select
    try:
        yield
    finally:
        attention.get_attn_backend = original


def replace_delta_rule(layer: Any, subclass: Any) -> None:
    """Sends every pass of a gated delta net through the subclass's `_forward_core`."""
    core = inspect.signature(expect(layer, "_forward_core", Callable))
    if list(core.parameters) != list(inspect.signature(subclass._forward_core).parameters)[1:]:
        raise unknown(type(layer), "_forward_core")
    replace_member(layer, "enable_fused_gdn_spec_decode", False, bool)  # which would go round it
    change_class(layer, subclass)


def capture_metadata_with(builder: Any, build: Callable[[Any], Any]) -> None:
    replace_member(builder, "build_for_cudagraph_capture", build, Callable)


def capture_only_uniform_batches(builder_class: Any, applies: Callable[[Any], bool]) -> None:
    """In engines whose config `applies`, a back end says so, and refuses to capture any other."""
    from vllm.v1.attention.backend import AttentionCGSupport

    declared = expect(builder_class, "get_cudagraph_support", Callable)
    original = expect(builder_class, "build_for_cudagraph_capture", Callable)
    if getattr(declared, MARK, False):
        return

    def support(cls: type, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        own = declared.__func__(cls, vllm_config, kv_cache_spec)
        limited = own == AttentionCGSupport.ALWAYS and applies(vllm_config)
        return AttentionCGSupport.UNIFORM_BATCH if limited else own

    def build(self: Any, common_attn_metadata: Any) -> Any:
        batch = common_attn_metadata
        ragged = batch.num_reqs * batch.max_query_len > batch.num_actual_tokens
        if ragged and applies(self.vllm_config):
            raise RuntimeError("The portable path must not capture a back end's ragged batch.")
        return original(self, batch)

    setattr(support, MARK, True)
    builder_class.get_cudagraph_support = classmethod(support)
    builder_class.build_for_cudagraph_capture = build


@contextmanager
def keeping_whole_graphs(compilation: Any) -> Iterator[None]:
    """Meanwhile vLLM picks its graph mode as if every back end could capture a uniform batch."""
    from vllm.v1.attention.backend import AttentionCGSupport

    original = expect(compilation, "resolve_cudagraph_mode_and_sizes", Callable)

    def resolve(support: AttentionCGSupport, *args: Any, **kwargs: Any) -> Any:
        at_least = max(support, AttentionCGSupport.UNIFORM_BATCH, key=lambda each: each.value)
        return original(at_least, *args, **kwargs)

    compilation.resolve_cudagraph_mode_and_sizes = resolve
    try:
        yield
    finally:
        del compilation.resolve_cudagraph_mode_and_sizes


def before_each_build(builder: Any, prepare: Callable[[Any, int], None]) -> None:
    """Shows `prepare` the builder and the pass's tokens, padded if it has a whole graph."""
    original = expect(builder, "build", Callable)

    def build(common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any) -> Any:
        prepare(builder, common_attn_metadata.num_actual_tokens)
        return original(common_prefix_len, common_attn_metadata, *args, **kwargs)

    builder.build = build


def before_each_latent_decode(latent: Any, prepare: Callable[[Any, int], None]) -> None:
    """The same for a builder of latent attention, with only the tokens that it decodes."""
    original = expect(latent, "_build_decode", Callable)

    def build(*args: Any, num_decode_tokens: int, **kwargs: Any) -> Any:
        prepare(latent, num_decode_tokens)
        return original(*args, num_decode_tokens=num_decode_tokens, **kwargs)

    latent._build_decode = build


def limit_flash_splits(builder: Any, most: int) -> None:
    if expect(builder, "max_num_splits", int):
        allowed = builder.vllm_config.attention_config.flash_attn_max_num_splits_for_cuda_graph
        builder.max_num_splits = min(allowed, most)


def forget_lora_mapping(manager: Any) -> None:
    """We have overwritten the kernels' metadata, which vLLM keeps if its own batch repeats."""
    replace_member(manager, "_last_mapping", None, object)
