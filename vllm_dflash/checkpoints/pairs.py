"""Targets with a published drafter, each in its publisher's own repository."""

import re

_QWEN_HYBRIDS = (
    *(f"Qwen3.5-{size}" for size in ("4B", "9B", "27B", "35B-A3B", "122B-A10B")),
    *(f"Qwen3.6-{size}" for size in ("27B", "35B-A3B")),
)
_LFM2 = (f"LFM2.5-{size}" for size in ("1.2B-Instruct", "2.6B", "8B-A1B", "24B-A2B"))

PAIRS = {
    **{f"Qwen/Qwen3-{n}B": f"deepseek-ai/dspark_qwen3_{n}b_block7" for n in (4, 8, 14)},
    **{f"Qwen/{name}": f"z-lab/{name}-DFlash" for name in _QWEN_HYBRIDS},
    **{f"openai/gpt-oss-{n}b": f"z-lab/gpt-oss-{n}b-DFlash" for n in (20, 120)},
    "meta-llama/Llama-3.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    **{f"LiquidAI/{name}": f"LiquidAI/{name}-DSpark" for name in _LFM2},
}

# Offline, vLLM replaces a repository's name with its folder in the hub's cache.
_SNAPSHOT = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/[^/]+/?$")


def published_drafter(target: str) -> str | None:
    if cached := _SNAPSHOT.search(target):
        target = "/".join(cached.groups())
    return next((PAIRS[name] for name in PAIRS if name.lower() == target.lower()), None)
