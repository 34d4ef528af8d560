"""The kernels that make drafts, against plain torch and Python."""

import pytest
import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

from tests.kernels.world import MAX_DRAFT_LEN, ROWS, World, span
from vllm_dflash.spec_decode.kernels.drafting import calibration
from vllm_dflash.spec_decode.kernels.drafting.arrange import unpack_forecast
from vllm_dflash.spec_decode.kernels.drafting.candidates import KEEP, LISTED, shortlist
from vllm_dflash.spec_decode.kernels.drafting.copy_match import LONGEST, OWN, POSITIONS
from vllm_dflash.spec_decode.kernels.drafting.draft_rows import block_rows, level_rows
from vllm_dflash.spec_decode.kernels.drafting.expand import expand
from vllm_dflash.spec_decode.kernels.drafting.graft import graft_copy
from vllm_dflash.spec_decode.kernels.drafting.transitions import Markov
from vllm_dflash.spec_decode.kernels.verify.chains import export_chains

pytestmark = pytest.mark.gpu
seeds = pytest.mark.parametrize("seed", range(3))


@pytest.mark.parametrize("deals", [1, 100, 150])
def test_shortlist_keeps_the_best_of_each_bucket(device, deals):
    world, vocab = World(device, 0), deals * LISTED + 7
    logits = torch.randn(3, 2, vocab, device=device)
    logits[0, 0, 5] = torch.nan
    ids, scores = shortlist(logits, None, world.batch)
    dealt = torch.nn.functional.pad(
        logits.nan_to_num(-torch.inf), (0, LISTED - 7), value=-torch.inf
    )
    if deals > 128:  # ids a whole tile apart meet first, and only the better goes on
        tile = 128 * LISTED
        late = dealt[..., tile:]
        early = dealt[..., : late.shape[-1]]
        early.copy_(torch.maximum(early, late))
        dealt = dealt[..., :tile]
    buckets = dealt.unflatten(-1, (-1, LISTED // KEEP, KEEP)).transpose(-3, -2).flatten(-2)
    assert torch.equal(scores, buckets.topk(KEEP).values.flatten(-2))
    assert torch.equal(logits.gather(-1, ids.long()), scores)


def test_a_batch_can_be_shortlisted_in_chunks(device):
    world = World(device, 1)
    world.upload(draft_temperature=[0.7, 0, 1.5, 0, 0], seeds=[3, 4, 5, 0, 0])
    logits = torch.randn(3, 2, 900, device=device)
    whole = shortlist(logits, None, world.batch)
    rest = shortlist(logits[1:], None, world.batch, first_request=1)
    assert torch.equal(rest.ids, whole.ids[1:]) and torch.equal(rest.scores, whole.scores[1:])


def test_a_perfect_drafter_draws_what_the_target_draws(device):
    world = World(device, 1)
    world.upload(draft_temperature=[0.7, 1.0, 1.5, 0, 0], seeds=[3, -(2**50), 2**40, 0, 0])
    batch, logits = world.batch, torch.randn(3, 4, 900, device=device)
    ids, scores = shortlist(logits[..., ::2].contiguous(), torch.arange(450, device=device), batch)
    drafts = 2 * ids.gather(-1, scores.argmax(-1, keepdim=True)).flatten()

    logits[..., 1::2] = -torch.inf  # the drafter's vocabulary is the even tokens
    request = torch.arange(3, device=device).repeat_interleave(4)
    positions = (torch.tensor(world.context[:3])[:, None] + torch.arange(4)).flatten().to(device)
    sampled = gumbel_sample(
        logits.flatten(0, 1), request, batch.draft_temperature, batch.seeds, positions, True, False
    )
    assert drafts.tolist() == sampled.tolist()


@pytest.mark.parametrize(("beam", "rank"), [(1, 0), (1, 8), (5, 0), (16, 80)])
def test_expand_is_a_beam_search(device, beam, rank):
    vocab, depth = 40, 3
    world = World(device, beam, vocab)
    logits = 2 * torch.randn(3, depth, vocab, device=device)
    embeds, unembeds = (torch.randn(2, vocab, rank, device=device) / 2).half()
    confidence, weight = torch.randn(3, device=device), torch.randn(rank, device=device)
    for level in range(depth):
        here = shortlist(logits[:, level : level + 1], None, world.batch, level)
        markov = Markov(embeds, True, unembeds, confidence, weight) if rank else None
        state = world.pool, world.batch, world.rules.penalties
        expand(*state, here, None, world.guide, level, beam, markov)

    for request in range(3):
        before = world.text[world.row[request], world.context[request], None].long().to(device)
        path = torch.zeros(1, device=device)
        for level in range(depth):
            steps = logits[request, level] + embeds[before].float() @ unembeds.float().T
            totals = path[:, None] + steps.log_softmax(-1)
            at = slice(level * beam, (level + 1) * beam)
            token = world.pool.token[request, at].long()
            parent = (
                world.pool.parent[request, at].long() - (level - 1) * beam if level else 0 * token
            )
            path = totals[parent, token]
            assert len({*zip(parent.tolist(), token.tolist(), strict=True)}) == beam
            torch.testing.assert_close(path, totals.flatten().topk(beam).values, atol=0.01, rtol=0)
            grade = (
                (4 * (confidence[request] + embeds[before].float() @ weight).sigmoid())
                .int()
                .clamp_max(3)
            )
            kind = world.pool.bin[request, at] // calibration.STEPS.value
            assert kind.tolist() == (grade[parent] * bool(rank)).tolist()
            before = token


def longest_match(text):
    """Its length, and where the copy starts."""
    best = 0, 0
    for end in range(len(text) - 1):
        length = 0
        while length < min(LONGEST, end + 1) and text[end - length] == text[-1 - length]:
            length += 1
        best = max(best, (length, end + 1 if length else 0))
    return best


@pytest.mark.parametrize(("vocab", "max_len"), [(2, 192), (1, 192), (3, 4800), (5000, 192)])
def test_copying_finds_the_longest_match_in_the_requests_own_text(device, vocab, max_len):
    world = World(device, vocab, vocab, max_len, copy=1)
    found = world.matches()[:3].max(1).values.tolist()
    texts = [world.text[r, : n + 1].tolist() for r, n in zip(world.row, world.context, strict=True)]
    found = [
        (match // POSITIONS.value // (OWN.value + 1), match % POSITIONS.value) for match in found
    ]
    assert found == [*map(longest_match, texts[:3])]


@pytest.mark.parametrize("left", [3, 40])
def test_copying_takes_a_longer_match_from_a_relative_and_from_nobody_else(device, left):
    world = World(device, left, vocab=5000, copy=1)
    first, second, third, relative, stranger = world.row
    text, lengths = world.batch.all_token_ids, world.batch.total_len
    world.families[[first, second, relative, stranger]] = torch.tensor([7, 7, 7, 8], device=device)
    for state_row in first, second, third:
        world.batch.num_computed_tokens[state_row], lengths[state_row] = 50, 51
    text[third, 41:51] = text[first, 41:51]  # the same ending, but no family
    text[first, 10:12] = text[first, 49:51]
    text[relative, 100:104], lengths[relative] = text[first, 47:51], 104 + left
    text[stranger, 20:30], lengths[stranger] = text[first, 41:51], 90
    text[second, 5:8] = text[relative, 60:63] = text[second, 48:51].clone()  # a tie

    graft_copy(world.pool, world.batch, world.matches(), span(0, 1))
    world.arrange(0, 1)
    copies = [list(world.paths(request)[-1]) for request in range(3)]
    from_relative = text[relative, 104 : 104 + min(left, MAX_DRAFT_LEN)].tolist()
    assert copies == [from_relative, text[second, 8 : 8 + MAX_DRAFT_LEN].tolist(), []]


@seeds
@pytest.mark.parametrize("beam", [1, 16])
def test_arrange_sorts_drafts_by_calibrated_chance(device, seed, beam):
    world = World(device, seed, tree=beam > 1)
    drafts = world.fill_pool(6, beam)
    world.arrange(6, beam)
    costs = world.calibration.costs.tolist()
    for request, bins in enumerate(drafts):
        cost = {p: sum(costs[bins[p[: i + 1]]] for i in range(len(p))) for p in bins}
        paths = world.paths(request)
        allowed = sorted(c for p, c in cost.items() if len(p) <= world.max_draft_len[request])
        assert [cost[p] for p in paths[1:]] == allowed[:63]
        assert world.tree.depth[request, : len(paths)].tolist() == [*map(len, paths)]
        lineages = [sum(1 << i for i, q in enumerate(paths) if p[: len(q)] == q) for p in paths]
        assert [a % 2**64 for a in world.tree.ancestors[request, : len(paths)].tolist()] == lineages
        chance = unpack_forecast(world.tree.forecast.cpu().numpy()).chance[request]
        expected = [torch.e ** (-c / 256) for c in allowed[:63]]
        assert chance.tolist() == pytest.approx(expected + [0] * (63 - len(expected)), abs=1e-4)


@seeds
@pytest.mark.parametrize(("depth", "beam"), [(0, 1), (4, 1), (4, 8)])
def test_a_copy_joins_the_drafts_without_repeating_any(device, seed, depth, beam):
    world = World(device, seed, vocab=3, copy=1, tree=beam > 1)
    drafts = world.fill_pool(depth, beam)
    graft_copy(world.pool, world.batch, world.matches(), span(depth, beam))
    world.arrange(depth, beam)
    chains = torch.zeros(ROWS, MAX_DRAFT_LEN, dtype=torch.int64, device=device)
    export_chains(chains, world.tree, world.batch, 4)
    for request, drafted in enumerate(drafts):
        text = world.text[world.row[request], : world.context[request] + 1].tolist()
        length, start = longest_match(text)
        copy = tuple(text[start:] * MAX_DRAFT_LEN)[: MAX_DRAFT_LEN * bool(length)]
        known = {*drafted, *(copy[:n] for n in range(len(copy) + 1))}
        known = {path for path in known if len(path) <= world.max_draft_len[request]}
        paths = world.paths(request)
        if beam > 1:
            assert sorted(paths) == sorted(known)
            continue
        chain = paths[-1]
        assert [*map(len, paths)] == [*range(len(paths))]
        assert chain in known and not any(p[:-1] == chain for p in known if p)
        assert chains[world.row[request], : len(chain)].tolist() == list(chain)


def test_a_blocks_rows_are_the_last_token_then_masks(device):
    world = World(device, 0)
    block_rows(world.rows, world.batch, 4, 3, mask_token=77)
    rows = world.rows
    for request, (state, n) in enumerate(zip(world.row[:3], world.context, strict=False)):
        at = slice(3 * request, 3 * request + 3)
        assert rows.input_ids[at].tolist() == [world.text[state, n], 77, 77]
        assert rows.positions[at].tolist() == rows.cache_pos[at].tolist() == [n, n + 1, n + 2]
        assert rows.base[at].tolist() == [n + 3] * 3
    assert rows.cache_pos[9:12].tolist() == [-1] * 3
    assert rows.query_start_loc[:5].tolist() == [0, 3, 6, 9, 12]


def test_a_levels_rows_see_their_ancestors(device):
    world, beam = World(device, 0), 4
    world.fill_pool(3, beam)
    level_rows(world.rows, world.batch, 3, world.pool, 2, beam)
    for row in range(3 * beam):
        request, node = row // beam, 2 * beam + row % beam
        parents, n = world.pool.parent[request].tolist(), world.context[request]
        lineage = node, parents[node], parents[parents[node]]
        assert world.rows.mask[row] == sum(1 << at for at in lineage)
        assert (world.rows.positions[row], world.rows.cache_pos[row]) == (n + 2, n + node)
        assert world.rows.source[row] == request * beam + parents[node] % beam
        assert world.rows.input_ids[row] == world.pool.token[request, node]
