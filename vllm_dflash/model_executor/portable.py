"""The switch that puts any card on the portable path, where only our kernel attends in our graphs.

Back ends that cannot capture a ragged batch, such as FlashAttention 2, take that path unasked.
"""

import os

VARIABLE = "VLLM_DFLASH_PORTABLE"


def enabled() -> bool:
    return os.environ.get(VARIABLE) == "1"
