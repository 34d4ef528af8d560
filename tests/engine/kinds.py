"""One tiny engine of every kind that we know. A new family adds a line to `KINDS`."""

from collections.abc import Callable
from typing import NamedTuple

from tests.drafters.models import block_drafter
from tests.engine import models
from tests.families import models as families
from tests.hybrids import models as hybrids
from tests.latent import models as latent
from tests.support import tiny

TREES, CHAINS, PORTABLE, FALLBACK = "trees", "chains", "portable", "fallback"


class Kind(NamedTuple):
    gets: str
    target: str | Callable = "qwen3"  # a default model's name, or a function that writes one
    drafter: str | Callable | None = None
    because: str = ""  # words of the reason for chains or the fallback
    flags: dict = {}  # of `LLM(...)`
    spec: dict = {}
    env: dict = {}


def qwen3_vl():
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[6, 5, 5])
    text = tiny.TARGET | dict(head_dim=tiny.HEAD, rope_parameters=rope)
    vision = dict(depth=1, hidden_size=32, num_heads=1, out_hidden_size=tiny.WIDTH)
    vision |= dict(deepstack_visual_indexes=[0])
    config = dict(text_config=text, vision_config=vision)
    return configured("qwen3_vl", "Qwen3VLForConditionalGeneration", **config)


def configured(kind, architecture, **config):
    """A target with no weights, which these engines do not load."""
    return tiny.written(write_config, kind, config | {"architectures": [architecture]})


def write_config(path, kind, **config):
    from transformers import AutoConfig

    AutoConfig.for_model(kind, **config).save_pretrained(path)
    tiny.write_tokenizer(path)


TEXT_ONLY = dict(language_model_only=True)
KINDS = {
    "no drafter": Kind(TREES),
    "DSpark": Kind(TREES, drafter="dspark"),
    "DFlash": Kind(TREES, drafter="dflash"),
    "EAGLE-3": Kind(TREES, "llama", "eagle3"),
    "MTP": Kind(TREES, models.mimo),
    "DFlash2": Kind(TREES, drafter=lambda: block_drafter("DFlash2")),
    "vLLM's speculator": Kind(
        FALLBACK, "qwen3", "eagle3", "use_local_argmax", spec={"use_local_argmax_reduction": True}
    ),
    "vLLM's block speculator": Kind(
        CHAINS, "qwen3", "dspark", "own speculator", spec={"use_local_argmax_reduction": True}
    ),
    "portable": Kind(PORTABLE, drafter="dspark", env={"VLLM_DFLASH_PORTABLE": "1"}),
    "sliding window": Kind(TREES, models.mistral),
    "short window": Kind(
        CHAINS, lambda: tiny.target("mistral", sliding_window=8), because="sliding window"
    ),
    "M-RoPE": Kind(TREES, qwen3_vl, flags=TEXT_ONLY),
    "Gemma 4": Kind(TREES, families.gemma, families.assistant),
    "Gemma 4 with images": Kind(
        TREES, families.gemma_with_vision, flags={"limit_mm_per_prompt": {"image": 1, "video": 0}}
    ),
    "MiMo V2": Kind(TREES, families.mimo),
    "gpt-oss": Kind(TREES, families.gpt_oss, "dflash"),
    "LFM2": Kind(TREES, "lfm2", "dspark"),
    "gated delta net": Kind(TREES, hybrids.qwen3_5, flags=TEXT_ONLY),
    "LFM3": Kind(TREES, hybrids.lfm3, "dspark"),
    "latent attention": Kind(PORTABLE, latent.glm),
    "sparse attention": Kind(PORTABLE, latent.glm_sparse),
    "latent with LoRA": Kind(
        FALLBACK, latent.deepseek, because="--enable-lora", flags={"enable_lora": True}
    ),
    "latent EAGLE-3": Kind(PORTABLE, latent.deepseek, latent.eagle3),
    "Mamba2": Kind(TREES, hybrids.mamba2, "dspark"),
    "Mamba2 with MTP": Kind(TREES, hybrids.mamba2_with_experts),
    "other recurrent layers": Kind(
        FALLBACK, hybrids.mamba2_on_vllms_kernels, "dflash", "recurrent layers"
    ),
    "an engine's flag": Kind(
        FALLBACK, because="--kv-sharing-fast-prefill", flags={"kv_sharing_fast_prefill": True}
    ),
}


def located(model):
    return model and str(model() if callable(model) else tiny.locate(model))
