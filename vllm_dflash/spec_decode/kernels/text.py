"""Reading a request's text, and the drafts that follow it, from inside a kernel."""

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode import batch as host
from vllm_dflash.spec_decode.batch import Batch

PENALTIES = tl.constexpr(host.PENALTIES)
LISTS = tl.constexpr(host.LISTS)
GRAMMAR = tl.constexpr(host.GRAMMAR)


@triton.jit
def text_of(batch: Batch, request: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A pointer to the request's tokens, and how many of them are in the cache."""
    req_idx = tl.load(batch.idx_mapping + request).to(tl.int64)
    text = batch.all_token_ids + req_idx * batch.text_stride
    return text, tl.load(batch.num_computed_tokens + req_idx)


@triton.jit
def request_of(
    query_start_loc: tl.tensor, num_reqs: tl.tensor, row: tl.tensor, STEPS: tl.constexpr
) -> tl.tensor:
    """The batch position that holds each row; `num_reqs` for rows past the last."""
    found = row * 0
    for step in tl.static_range(STEPS):
        probe = tl.minimum(found + (1 << (STEPS - 1 - step)), num_reqs)
        found = tl.where(tl.load(query_start_loc + probe) <= row, probe, found)
    return found


@triton.jit
def has_bit(words: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (tl.load(words + (index >> 5), mask, 0) >> (index & 31)) & 1 != 0
