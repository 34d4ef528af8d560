"""The switch for the portable path, on which the captured step attends with our kernel alone.

The back end then need not capture ragged batches, which FlashAttention 2 cannot.
"""

import os

VARIABLE = "VLLM_DFLASH_PORTABLE"


def enabled() -> bool:
    return os.environ.get(VARIABLE) == "1"
