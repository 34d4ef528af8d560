"""Switch speculation off and on in a running engine, for an A/B test or an incident."""

from typing import TYPE_CHECKING

from vllm_dflash.model_executor.patches import SWITCH
from vllm_dflash.options import METHOD
from vllm_dflash.settings import settings_of

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.config import VllmConfig
    from vllm.v1.engine.async_llm import AsyncLLM


def speculation(llm: "LLM", enabled: bool | None = None) -> bool:
    """Switch it from the next step on, or with no `enabled` only ask. True if it is now on."""
    from vllm.v1.engine.core_client import InprocClient, SyncMPClient

    engine = llm.llm_engine
    _check(engine.vllm_config, enabled)
    client = engine.engine_core
    if isinstance(client, SyncMPClient):
        return client.call_utility(SWITCH, enabled)
    if isinstance(client, InprocClient):
        return getattr(client.engine_core, SWITCH)(enabled)
    raise TypeError(f"Cannot reach an engine through a {type(client).__name__}.")


async def speculation_async(engine: "AsyncLLM", enabled: bool | None = None) -> list[bool]:
    """The same, with an answer from each data-parallel engine that this client manages."""
    _check(engine.vllm_config, enabled)
    return await engine.engine_core.call_utility_all_async(SWITCH, enabled)


def _check(config: "VllmConfig", enabled: object) -> None:
    if enabled is not None and not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True, False or None; got {enabled!r:.80}.")
    if settings_of(config) is None:
        raise ValueError(f'This engine was not started with "method": "{METHOD}".')
