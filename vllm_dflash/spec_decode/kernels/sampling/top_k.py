"""Top-k, top-p and the draw for a small k, reading the vocabulary once and writing none of it.

One pass finds the largest logit of each group of tokens. The next best token is then always in
the best group, so a row takes k short reads. Of equal logits the lower id is first, as in vLLM.
"""

from torch import Tensor

from vllm_dflash.compat import gumbel_noised_argmax, tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.kernels.background import skippable

GROUP = 256
GROUPS_EACH = 16
DROPPED = tl.constexpr(float("-inf"))
NOWHERE = tl.constexpr(1 << 30)


@triton.jit
def _group_maxima(
    maxima: tl.tensor, logits: tl.tensor, requests: tl.tensor, batch: Batch, most: tl.tensor,
    GROUPS: tl.constexpr, EACH: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if tl.load(batch.top_k + tl.load(requests + row)) <= most:
        group = tl.program_id(1) * EACH + tl.arange(0, EACH)
        ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        block = tl.load(logits + row * batch.vocab_size + ids, ids < batch.vocab_size, DROPPED)
        block = tl.where(block > DROPPED, block, DROPPED)  # drops NaN
        tl.store(maxima + row * GROUPS + group, tl.max(block, axis=1))


@skippable
@triton.jit
def _draw(
    tokens: tl.tensor, maxima: tl.tensor, logits: tl.tensor, requests: tl.tensor,
    positions: tl.tensor, batch: Batch, most: tl.tensor, FP64: tl.constexpr, SLOTS: tl.constexpr,
    GROUPS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + row)
    k = tl.load(batch.top_k + request)
    if k > most:
        return
    groups = tl.arange(0, GROUPS)
    slot = tl.arange(0, SLOTS)
    left = tl.load(maxima + row * GROUPS + groups, groups * GROUP < batch.vocab_size, DROPPED)
    values = tl.full((SLOTS,), DROPPED, tl.float32)
    chosen = tl.zeros((SLOTS,), tl.int32)
    best, last, count = tl.max(left), k * 0 - 1, k * 0  # `last` is the latest id taken at `best`
    top = best
    while (count < k) & (best > DROPPED):
        group = tl.min(tl.where(left == best, groups, NOWHERE))
        ids = group * GROUP + tl.arange(0, GROUP)
        block = tl.load(logits + row * batch.vocab_size + ids, ids < batch.vocab_size, DROPPED)
        token = tl.min(tl.where((block == best) & (ids > last), ids, NOWHERE))
        values = tl.where(slot == count, best, values)
        chosen = tl.where(slot == count, token, chosen)
        behind = (block < best) | ((block == best) & (ids > token))
        left = tl.where(groups == group, tl.max(tl.where(behind, block, DROPPED)), left)
        following = tl.max(left)
        best, last, count = following, tl.where(following == best, token, -1), count + 1

    mass = tl.exp(values - top)
    p = tl.load(batch.top_p + request)
    kept = (slot == 0) | (tl.cumsum(mass, 0) - mass < tl.where(p < 1, p, 2.0) * tl.sum(mass))
    seed = tl.load(batch.seeds + request)
    temperature = tl.load(batch.temperature + request)
    _, winner = gumbel_noised_argmax(
        values, chosen, kept, seed, tl.load(positions + row), temperature, False, FP64, False
    )
    tl.store(tokens + row, tl.sum(tl.where(slot == winner, chosen, 0)))


def draw_from_top_k(
    tokens: Tensor,
    logits: Tensor,
    request: Tensor,
    positions: Tensor,
    batch: Batch,
    most: int,
    fp64: bool,
) -> None:
    """Set `tokens` at the rows whose k is `most` or less. `logits` are as `steer` leaves them."""
    used = triton.cdiv(batch.vocab_size, GROUP)
    groups = triton.next_power_of_2(used)
    each = min(GROUPS_EACH, groups)
    maxima = logits.new_empty(len(logits), groups)
    _group_maxima[(len(logits), triton.cdiv(used, each))](
        maxima=maxima,
        logits=logits,
        requests=request,
        batch=batch,
        most=most,
        GROUPS=groups,
        EACH=each,
        GROUP=GROUP,
    )
    _draw[(len(logits),)](
        tokens=tokens,
        maxima=maxima,
        logits=logits,
        requests=request,
        positions=positions,
        batch=batch,
        most=most,
        FP64=fp64,
        SLOTS=triton.next_power_of_2(most),
        GROUPS=groups,
        GROUP=GROUP,
        num_warps=1,
    )
