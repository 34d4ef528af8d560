"""Find where a request's last tokens occurred before in its own text."""

import torch
from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.kernels.text import text_of

LONGEST = 16  # a longer match is no better evidence
SCANNERS = 8  # programs per request
POSITIONS = tl.constexpr(1 << 26)


@triton.jit
def _match(out: tl.tensor, batch: Batch, LONGEST: tl.constexpr, BLOCK: tl.constexpr) -> None:
    request, scanner = tl.program_id(0), tl.program_id(1)
    if (tl.load(batch.reach + request) == 0) | (tl.load(batch.copy) == 0):
        return
    text, last = text_of(batch, request)
    best = tl.zeros((BLOCK,), tl.int32)
    for first in range(scanner * BLOCK, last, tl.num_programs(1) * BLOCK):
        end = first + tl.arange(0, BLOCK)
        alive = end < last
        length = tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(LONGEST):
            alive &= end >= back
            wanted = tl.load(text + tl.maximum(last - back, 0))
            alive &= tl.load(text + end - back, mask=alive, other=-1) == wanted
            length += alive.to(tl.int32)
        best = tl.maximum(best, tl.where(length > 0, length * POSITIONS + end + 1, 0))
    tl.store(out + request * tl.num_programs(1) + scanner, tl.max(best))


def find_matches(batch: Batch, num_reqs: int) -> Tensor:
    """[requests, scanners]. A row's largest entry is its longest match, the latest of equals.

    An entry packs the length above the position of the token that followed; 0 is no match.
    The scan reads four bytes a token, where attention reads tens of kilobytes.
    """
    scanners = SCANNERS if batch.device.type == "cuda" else 1
    out = torch.empty(num_reqs, scanners, dtype=torch.int32, device=batch.device)
    _match[(num_reqs, scanners)](out, batch, LONGEST, 512)
    return out
