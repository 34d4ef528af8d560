"""vLLM's entry point, run in each of its processes. Our classes are registered by name only."""

from vllm_dflash.checkpoints.blocks import RECURRENT_ARCHITECTURE
from vllm_dflash.model_executor import patches
from vllm_dflash.options import METHOD

SUPPORTED_VLLM = ("0.35", "0.36")


def register() -> None:
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in SUPPORTED_VLLM:
        series = SUPPORTED_VLLM[-1]
        patches.refuse_method(
            f"{METHOD} needs vLLM {series}, but {vllm.__version__} is installed. "
            f"Run: pip install 'vllm=={series}.*'"
        )
        return

    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    register_speculative_method(METHOD, "vllm_dflash.model_executor.config.method.MethodConfig")
    vllm.ModelRegistry.register_model(
        RECURRENT_ARCHITECTURE,
        "vllm_dflash.model_executor.models.draft_recurrent:RecurrentDSparkForCausalLM",
    )
    patches.allow_speculators_checkpoints()
