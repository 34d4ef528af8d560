"""Find where a request's last tokens occurred before: in its own text, or in a relative's.

Relatives are the requests that may share text. One that has finished still counts, until another
request takes its `req_idx`.
"""

import torch
from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.text import text_of

LONGEST = 16  # a longer match is no better evidence
SCANNERS = 8  # programs per request
POSITIONS = tl.constexpr(1 << 26)
# A request reads this many relatives, and this many last tokens of each, however many there are.
RELATIVES = tl.constexpr(8)
RECENT = tl.constexpr(4096)
OWN = tl.constexpr((1 << 20) - 1)  # in place of a `req_idx`: the largest, so that it wins a tie


@triton.jit
def _scan(
    text: tl.tensor, last: tl.tensor, other: tl.tensor, start: tl.tensor, stop: tl.tensor,
    stride: tl.tensor, owner: tl.tensor, LONGEST: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The best match for the end of `text` that ends before `stop` in `other`."""
    best = tl.zeros((BLOCK,), tl.int32)
    for first in range(start, stop, stride):
        end = first + tl.arange(0, BLOCK)
        alive = end < stop
        length = tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(LONGEST):
            alive &= tl.minimum(end, last) >= back
            wanted = tl.load(text + tl.maximum(last - back, 0))
            alive &= tl.load(other + end - back, mask=alive, other=-1) == wanted
            length += alive.to(tl.int32)
        best = tl.maximum(best, tl.where(length > 0, length * POSITIONS + end + 1, 0))
    found = tl.max(best).to(tl.int64)
    return (found // POSITIONS * (OWN + 1) + owner) * POSITIONS + found % POSITIONS


@triton.jit
def unpack_match(match: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its length, whose text it is in, and the position of the token that followed."""
    above = (match // POSITIONS).to(tl.int32)
    return above // (OWN + 1), above % (OWN + 1), (match % POSITIONS).to(tl.int32)


@triton.jit
def copy_of(
    batch: Batch, request: tl.tensor, matches: tl.tensor, SCANNERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The match's length, a pointer to what followed, its period, and how many tokens to take."""
    match = tl.max(tl.load(matches + request * SCANNERS + tl.arange(0, SCANNERS)))
    matched, owner, source = unpack_match(match)
    count = tl.where(matched > 0, tl.load(batch.max_draft_len + request), 0)
    # A copy that runs into the end of the request's own text goes on with its own tokens.
    text, last = text_of(batch, request)
    period = last + 1 - source
    if (matched > 0) & (owner != OWN):
        text = batch.all_token_ids + owner.to(tl.int64) * batch.text_stride
        period = tl.load(batch.total_len + owner) - source
        count = tl.minimum(count, period)
    return matched, text + source, period, count


@skippable
@triton.jit
def _match(
    out: tl.tensor, batch: Batch, families: tl.tensor, SLOTS: tl.constexpr, SIZE: tl.constexpr,
    LONGEST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    scanner = tl.program_id(1)
    scanners = tl.num_programs(1)
    if (tl.load(batch.max_draft_len + request) == 0) | (tl.load(batch.copy) == 0):
        return
    text, last = text_of(batch, request)
    req_idx = tl.load(batch.idx_mapping + request)
    family = tl.load(families + req_idx)
    best = _scan(text, last, text, scanner * BLOCK, last, scanners * BLOCK, OWN, LONGEST, BLOCK)
    if family != 0:
        # The slots after its own, so that a large family's members read different relatives.
        slot = (req_idx + 1 + tl.arange(0, SIZE)) % SIZE
        related = (tl.load(families + slot, slot < SLOTS, 0) == family) & (slot != req_idx)
        number = tl.where(related, tl.cumsum(related.to(tl.int32), 0), 0)
        for nth in range(scanner, tl.minimum(tl.max(number), RELATIVES), scanners):
            owner = tl.sum(tl.where(number == nth + 1, slot, 0))
            other = batch.all_token_ids + owner.to(tl.int64) * batch.text_stride
            stop = tl.load(batch.total_len + owner) - 1
            start = tl.maximum(stop - RECENT, 0)
            found = _scan(text, last, other, start, stop, BLOCK, owner, LONGEST, BLOCK)
            best = tl.maximum(best, found)
    tl.store(out + request * scanners + scanner, best)


def make_matches(batch: Batch) -> Tensor:
    """[max_num_reqs, scanners]. A row's largest entry is its longest match, the latest of equals.

    For the entries, see `unpack_match`.
    """
    scanners = SCANNERS if batch.device.type == "cuda" else 1
    return torch.zeros(batch.max_num_reqs, scanners, dtype=torch.int64, device=batch.device)


def find_matches(matches: Tensor, batch: Batch, families: Tensor, num_reqs: int) -> None:
    """`families` is by `req_idx`: relatives have the same number, and 0 has none.

    The scan reads four bytes a token, where attention reads tens of kilobytes.
    """
    slots = len(families)
    size = max(triton.next_power_of_2(slots), 32)
    _match[(num_reqs, matches.shape[1])](
        out=matches,
        batch=batch,
        families=families,
        SLOTS=slots,
        SIZE=size,
        LONGEST=LONGEST,
        BLOCK=512,
    )
