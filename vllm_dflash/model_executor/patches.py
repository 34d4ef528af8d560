"""The places where vLLM has no hook. Each patch acts only under our method."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from vllm_dflash.options import METHOD

_MARK = "patched_by_vllm_dflash"


def finish_engine_configs_with(finish: Callable[[Any], None]) -> None:
    """Shows `finish` each `VllmConfig` before vLLM fills in the scheduler and the graph sizes."""
    from vllm.config import VllmConfig

    def patch(original: Callable[..., None], self: Any) -> None:
        finish(self)
        original(self)

    _wrap(VllmConfig, "try_verify_and_update_config", patch, expects="self")
    _add_step_logger()  # only now: its imports take seconds, which other methods must not pay


def allow_speculators_checkpoints() -> None:
    """`vllm serve SPECULATORS_CHECKPOINT` ties a custom method to one family; ours has several."""
    from vllm.transformers_utils import config

    key = "vllm_speculative_config"

    def patch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        asked: Any = kwargs.get(key)
        if not _is_ours(asked):
            return original(*args, **kwargs)
        model, tokenizer, found = original(*args, **kwargs | {key: None})
        # Only the drafter's name is kept, so that the depth has our default.
        return model, tokenizer, asked | {"model": found["model"]} if found else asked

    for module in (config, sys.modules.get("vllm.engine.arg_utils")):
        if module is not None:
            _wrap(module, "maybe_override_with_speculators", patch, expects=key)


def _add_step_logger() -> None:
    """vLLM's entry point for stat loggers would override `--disable-log-stats` for every method."""
    from vllm.v1.metrics.loggers import StatLoggerManager

    from vllm_dflash.model_executor.metrics import StepLogger
    from vllm_dflash.settings import settings_of

    def patch(
        original: Callable[..., None], self: Any, vllm_config: Any, *a: Any, **k: Any
    ) -> None:
        original(self, vllm_config, *a, **k)
        if settings_of(vllm_config) is not None:
            self.stat_loggers.insert(0, StepLogger(vllm_config, self.stat_loggers))

    _wrap(StatLoggerManager, "__init__", patch, expects="vllm_config")


def refuse_method(reason: str) -> None:
    """For other vLLM versions, where the hook that registers a method may not exist."""
    from vllm.engine.arg_utils import EngineArgs

    def patch(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(self.speculative_config) or getattr(self, "spec_method", None) == METHOD:
            raise ValueError(reason)
        return original(self, *args, **kwargs)

    _wrap(EngineArgs, "create_engine_config", patch, expects="self")


def _is_ours(speculative_config: Any) -> bool:
    return isinstance(speculative_config, dict) and speculative_config.get("method") == METHOD


def _wrap(owner: Any, name: str, patch: Callable[..., Any], *, expects: str) -> None:
    original = getattr(owner, name, None)
    if getattr(original, _MARK, False):
        return
    if original is None or expects not in inspect.signature(original).parameters:
        raise RuntimeError(f"vllm-dflash does not recognise this vLLM's {owner.__name__}.{name}.")

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    setattr(wrapper, _MARK, True)
    setattr(owner, name, wrapper)
