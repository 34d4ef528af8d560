"""Our latent attention against plain torch, where it is attention whose value begins its key."""

import random

import pytest
import torch

from tests.kernels.test_attention import LENGTHS, assert_close, draw, fill_rows, reference
from tests.kernels.world import ROWS, World
from vllm_dflash.spec_decode.buffers import PageTable
from vllm_dflash.spec_decode.kernels.attention.attend import Context, Layer
from vllm_dflash.spec_decode.kernels.attention.latent import tuning
from vllm_dflash.spec_decode.kernels.attention.latent.attend import Query, Scales, attend_latent
from vllm_dflash.spec_decode.kernels.attention.latent.indexer import (
    IndexerCache,
    drop_unseen,
    score_keys,
)
from vllm_dflash.spec_decode.kernels.attention.tiles import Pass, plan_tiles

pytestmark = pytest.mark.gpu
FP8 = torch.float8_e4m3fn


class Case:
    def __init__(self, device, seed, page):
        small = device == "cpu"
        self.heads = random.Random(seed).choice([1, 2] if small else [5, 16, 20, 128])
        self.rank, rope = (32, 16) if small and seed else (512, 64)
        self.world = world = World(device, seed, max_len=320)
        blocks = 1 + torch.randperm(ROWS * 320 // page, dtype=torch.int32, device=device)
        world.table = PageTable(blocks.view(ROWS, -1), page, page)
        self.query = draw(device, sum(LENGTHS), self.heads, self.rank + rope)
        self.cache = draw(device, 1 + len(blocks), page, self.rank + rope)
        self.scale = (self.rank + rope) ** -0.5
        self.out = torch.full_like(self.query[..., : self.rank], torch.nan).contiguous()

    def expected(self, window=999):
        both = torch.cat([self.cache, self.cache[..., : self.rank]], -1)[:, None]
        return reference(self.world, self.query, both, Layer(self.scale), window)

    def attend(self, wanted, query, cache, scales, window=None, context=None, lone_rows=None):
        rows, batch, out = self.world.rows, self.world.batch, self.out
        requests = batch.idx_mapping, batch.num_reqs, 5 if lone_rows is None else len(lone_rows)
        attn_pass = Pass(rows, rows.query_start_loc, *requests, len(out), window, lone_rows)
        fitted = tuning.for_device(wanted, out.element_size(), out.device)
        tiles = plan_tiles(attn_pass, 1, self.heads, fitted)
        parts = Query(*query.tensor_split([self.rank], -1))
        attend_latent(out, parts, cache, self.world.table, attn_pass, tiles, scales, context)
        return out


@pytest.mark.parametrize("seed", range(6))
def test_any_tiles_pages_window_and_cache_type(device, seed):
    case = Case(device, seed, page=[16, 64, 32, 80, 64, 16][seed])
    fill_rows(case.world)
    query, cache, scales = case.query, case.cache, Scales(case.scale)
    if seed % 2:
        scales = scales._replace(cache=torch.tensor(0.5, device=device))
        cache = (cache * 2).to(FP8)
        case.cache = cache.float() / 2
    if seed == 3:  # as most back ends want it beside an FP8 cache
        scales = scales._replace(query=torch.tensor(0.25, device=device))
        query = (query * 4).to(FP8)
        case.query = query.float() / 4
    window = torch.tensor([90], dtype=torch.int32, device=device) if seed in (2, 5) else None
    units = 1 if seed in (0, 4) else 16 * case.heads
    wanted = tuning.tuning_for(1, units, short=seed < 3)._replace(split_keys=48)
    out = case.attend(wanted, query, cache, scales, window)
    assert_close(out, case.expected(999 if window is None else 90))


@pytest.mark.parametrize("prompt_start", [0, 29])
def test_rows_carry_on_from_attention_over_their_context(device, prompt_start):
    case = Case(device, 1, page=16)
    world = case.world
    world.context[4] = world.batch.num_computed_tokens[world.row[4]] = prompt_start
    fill_rows(world)
    lse = torch.empty(case.heads, len(case.out), device=device)
    for request, (state, length) in enumerate(zip(world.row, world.context, strict=True)):
        at = slice(*world.rows.query_start_loc[request : request + 2].tolist())
        own = case.cache[world.table.blocks[state].long()].float().flatten(0, 1)[:length]
        scores = case.query[at].float() @ own.T * case.scale
        lse[:, at] = scores.logsumexp(-1).T
        case.out[at] = scores.softmax(-1) @ own[:, : case.rank]
    context = Context(lse, world.batch.num_computed_tokens)
    wanted = tuning.tuning_after_context(1, 1)
    out = case.attend(wanted, case.query, case.cache, Scales(case.scale), context=context)
    assert_close(out, case.expected())


def test_lone_rows_are_the_only_ones_that_attend(device):
    case = Case(device, 2, page=16)
    fill_rows(case.world)
    lone = case.world.rows.query_start_loc[:3] + torch.tensor(LENGTHS[:3], device=device).int() // 2
    wanted = tuning.tuning_for(1, 32, True)._replace(split_keys=48)
    out = case.attend(wanted, case.query, case.cache, Scales(case.scale), lone_rows=lone)
    assert_close(out[lone], case.expected()[lone])
    assert out.isfinite().all(2).all(1).nonzero()[:, 0].tolist() == lone.tolist()


@pytest.mark.parametrize(("heads", "block"), [(4, 64), (32, 64), (64, 128)])
def test_an_indexer_scores_only_the_keys_that_a_row_sees(device, heads, block):
    world = World(device, heads, max_len=256)
    fill_rows(world)
    rows = world.rows
    rows.request[: sum(LENGTHS)] = torch.arange(5).repeat_interleave(torch.tensor(LENGTHS))
    blocks = torch.randperm(ROWS * 256 // block, dtype=torch.int32, device=device).view(ROWS, -1)
    cache = IndexerCache.of(torch.zeros(ROWS * 4, 64, 132, dtype=torch.uint8, device=device))
    keys, scales = cache.keys.view(FP8), cache.scales.view(torch.float32)
    keys.copy_(torch.randn(keys.shape, device=device))
    scales.uniform_(0.5, 2)
    query = torch.randn(sum(LENGTHS), heads, 128, device=device).to(FP8)
    weights = torch.randn(sum(LENGTHS), heads, device=device)
    table, mapping = PageTable(blocks, block, block), world.batch.idx_mapping
    offered = torch.arange(256, dtype=torch.int32, device=device).repeat(len(query), 1)
    drop_unseen(offered, rows)

    # In two parts, so that the rows which are scored together start anywhere in a request.
    scores = torch.full((len(query), 256), torch.nan, device=device)
    state = query, weights, cache, table, rows, mapping
    lengths = torch.cat([score_keys(scores[:37], 0, *state), score_keys(scores[37:], 37, *state)])
    rounding = 0.01 if device == "cpu" else 0.2  # Hopper sums FP8 products in fewer bits

    for row, length in enumerate(lengths[:, 0].tolist()):
        base, mask = int(rows.base[row]), int(rows.mask[row])
        seen = [*range(base), *(base + i for i in range(64) if mask >> i & 1)]
        assert offered[row][offered[row] >= 0].tolist() == seen
        assert length == rows.cache_pos[row] + 1
        seen = [key for key in seen if key < length]  # no drafter with an indexer looks ahead
        assert scores[row].isfinite().nonzero()[:, 0].tolist() == seen
        assert not scores[row, :length].isnan().any()
        own = blocks[mapping[rows.request[row]]].long()
        k = (keys.float() * scales).view(-1, block, 128)[own].flatten(0, 1)[seen]
        expected = (k @ query[row].float().T).relu() @ weights[row]
        torch.testing.assert_close(scores[row, seen], expected, atol=rounding, rtol=1e-3)
