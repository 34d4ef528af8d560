"""Whether vLLM's own speculator can draft after a captured step: see `captured/handover.py`."""

from vllm.config import VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

from vllm_dflash.model_executor.capabilities.support import Support
from vllm_dflash.model_executor.connectors import has_connector
from vllm_dflash.model_executor.models.hybrids.registry import has_recurrent_layers
from vllm_dflash.settings import Settings

READERS = "propose", "_prepare_graph_replay"  # the methods that are given vLLM's batch


def expected(config: VllmConfig, settings: Settings) -> Support:
    if not settings.delegated or follows_captured_step(config, settings):
        return Support()
    return Support(fallback=f"vLLM's own speculator ({settings.delegation})")


def loaded(runner: GPUModelRunner, settings: Settings) -> Support:
    return expected(runner.vllm_config, settings)


def stock_speculator(config: VllmConfig) -> type:
    speculator_config = config.speculative_config.speculator_config
    return resolve_obj_by_qualname(speculator_config.stock_speculator_class)


def follows_captured_step(config: VllmConfig, settings: Settings) -> bool:
    """Only a block speculator can: the others reuse the attention metadata of vLLM's step."""
    if (
        not settings.copy  # vLLM's own rule accepts the drafts
        or config.parallel_config.data_parallel_size > 1
        or config.lora_config
        or has_connector(config)
        or has_recurrent_layers(config.model_config)
    ):
        return False
    stock = stock_speculator(config)
    return all(getattr(stock, each, None) is getattr(DFlashSpeculator, each) for each in READERS)
