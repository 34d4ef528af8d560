"""What we need to know of one of vLLM's attention back ends."""

import inspect
from typing import Any, ClassVar

from torch import Tensor

from vllm_dflash.spec_decode.kernels.attention.attend import Layer

FLOAT_CACHES = "auto", "float16", "bfloat16"
FP8_CACHES = "fp8", "fp8_e4m3"


class Backend:
    # vLLM's classes, by name. Their subclasses attend in other ways, and need their own entries.
    backend_class: ClassVar[str]
    impl_class: ClassVar[str]
    # Those of its K/V caches that our kernel reads.
    cache_dtypes: ClassVar[tuple[str, ...]] = (*FLOAT_CACHES, *FP8_CACHES)
    # Its metadata comes from the host's lengths, which a captured step does not know.
    plans_on_host: ClassVar[bool] = False
    # The implementation's arguments that our kernel honours, or that the layout checks.
    known_arguments: ClassVar[frozenset[str]] = frozenset(
        {
            "num_heads", "head_size", "scale", "num_kv_heads", "alibi_slopes", "sliding_window",
            "kv_cache_dtype", "logits_soft_cap", "attn_type", "kv_sharing_target_layer_name",
            "sinks",
        }
    )  # fmt: skip

    def obstacle(self, impl: Any) -> str | None:
        """Why our kernel cannot stand in for this implementation."""
        if type(impl).__name__ != self.impl_class:
            return f"{type(impl).__name__} attention"
        if unknown := _named_arguments(type(impl)) - self.known_arguments:
            return f"attention that takes {min(unknown)}"
        return None

    def expects_ragged_graphs(self) -> bool:
        """Whether it should capture ragged batches on this card. Once it is built, it says."""
        return True

    def splits_long_contexts(self) -> bool:
        """Whether, in a graph for any mix of widths, it spreads a long context over the card."""
        return True

    def builder_class(self, vllm_backend: Any) -> Any:
        """The class that builds its metadata for text."""
        return vllm_backend.get_builder_cls()

    def reads_context(self, layer: Any) -> bool:
        """Whether it has `attend_context` for this layer."""
        return False

    def attend_context(
        self, output: Tensor, query: Tensor, cache: Tensor, metadata: Any, scores: Layer
    ) -> Tensor:
        """Attend to the contexts alone. Returns the log of each row's sum of weights."""
        raise NotImplementedError


def _named_arguments(impl_class: type) -> set[str]:
    """Its bases' too, since a subclass may pass on `*args` and `**kwargs`."""
    constructors = (vars(kind).get("__init__") for kind in impl_class.__mro__)
    codes = (inspect.unwrap(each).__code__ for each in constructors if inspect.isfunction(each))
    return {name for code in codes for name in inspect.getargs(code).args[1:]}
