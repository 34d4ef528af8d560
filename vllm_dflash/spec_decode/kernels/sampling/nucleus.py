"""Top-p without a search for its threshold: draw from all tokens, then check the one drawn.

Order tokens by logit, and ties by id. The nucleus is a prefix of that order, so a token outside
it rules out all that follow it. Drawing again from those ahead, with the same noise, ends at the
token that a draw from the nucleus gives. Only a share 1 - p of the rows need a second draw.
"""

from torch import Tensor

from vllm_dflash.compat import gumbel_noised_argmax, tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.kernels.background import skippable

BLOCK = 8192


@triton.jit
def _read(
    logits: tl.tensor, ids: tl.tensor, vocab: tl.tensor, token: tl.tensor, level: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """These logits, and which are ahead of `token`, whose logit is `level`."""
    block = tl.load(logits + ids, ids < vocab, float("-inf"))
    return block, (block > level) | ((block == level) & (ids < token))


@triton.jit
def _is_outside(
    logits: tl.tensor, vocab: tl.tensor, token: tl.tensor, p: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    level = tl.load(logits + token)
    before = tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, vocab, BLOCK):
        block, ahead = _read(logits, first + tl.arange(0, BLOCK), vocab, token, level)
        mass = tl.exp(block - level)  # finite: noise made up the difference to the likeliest
        before += tl.where(ahead, mass, 0.0)
        total += mass
    mass_before = tl.sum(before)
    return (mass_before > 0) & (mass_before >= p * tl.sum(total))  # false for NaN


@skippable
@triton.jit
def _redraw(
    tokens: tl.tensor, logits: tl.tensor, logits_stride: tl.tensor, vocab: tl.tensor,
    requests: tl.tensor, positions: tl.tensor, batch: Batch, FP64: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    request = tl.load(requests + row)
    p = tl.load(batch.top_p + request)
    temperature = tl.load(batch.temperature + request)
    if (p >= 1) | (temperature == 0) | (tl.load(batch.top_k + request) < vocab):
        return
    seed = tl.load(batch.seeds + request)
    position = tl.load(positions + row)
    logits += row.to(tl.int64) * logits_stride
    token = tl.minimum(tl.load(tokens + row), vocab - 1).to(tl.int32)
    while _is_outside(logits, vocab, token, p, BLOCK):
        level = tl.load(logits + token)
        winner = 0
        best = tl.full((), float("-inf"), tl.float64 if FP64 else tl.float32)
        for first in range(0, vocab, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            block, ahead = _read(logits, ids, vocab, token, level)
            score, at = gumbel_noised_argmax(
                block, ids, ahead, seed, position, temperature, False, FP64, False
            )
            winner = tl.where(score > best, first + at, winner)
            best = tl.maximum(score, best)
        token = winner
    tl.store(tokens + row, token)


def redraw_outside_nucleus(
    tokens: Tensor,
    logits: Tensor,
    request: Tensor,
    positions: Tensor,
    batch: Batch,
    fp64: bool,
) -> None:
    """Correct `tokens` at the rows with no top-k. `logits` are as `steer` leaves them."""
    vocab = logits.shape[1]
    _redraw[(len(tokens),)](
        tokens=tokens,
        logits=logits,
        logits_stride=logits.stride(0),
        vocab=vocab,
        requests=request,
        positions=positions,
        batch=batch,
        FP64=fp64,
        BLOCK=min(BLOCK, triton.next_power_of_2(vocab)),
        num_warps=16,
    )
