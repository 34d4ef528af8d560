"""Each node's logits are what plain decoding would make of them after the same text."""

import pytest
import torch

from tests.kernels.world import ROWS, TOKENS, World, span
from tests.support.steering import steered
from vllm_dflash.spec_decode.batch import GRAMMAR, LISTS, PENALTIES
from vllm_dflash.spec_decode.buffers import LogitsRows
from vllm_dflash.spec_decode.kernels.drafting.candidates import shortlist
from vllm_dflash.spec_decode.kernels.drafting.expand import expand
from vllm_dflash.spec_decode.kernels.drafting.graft import graft_forced
from vllm_dflash.spec_decode.kernels.sampling.steer import steer, steer_drafts
from vllm_dflash.spec_decode.kernels.verify.accept import accept, advance
from vllm_dflash.spec_decode.kernels.verify.adapters import AdapterGroups, group_by_adapter
from vllm_dflash.spec_decode.kernels.verify.layout import lay_out, share_budget

pytestmark = pytest.mark.gpu
VOCAB = 5
START, END, FORCED_END = [0, 1], [2, 2], [3, 2, 2]


def draw_rules(rng, output):
    """`LISTS` rules, in the words of `steered`."""
    tokens = range(VOCAB)
    words = [[rng.choice(tokens) for _ in range(rng.randint(2, 3))] for _ in range(2)]
    return dict(
        allowed_token_ids=rng.sample(tokens, rng.choice([0, 4])),
        logit_bias={token: rng.uniform(-2, 2) for token in rng.sample(tokens, rng.randint(0, 3))},
        stop_token_ids=rng.sample(tokens, 1),
        min_tokens=len(output) + rng.randint(0, 3),
        bad_word_ids=words[: rng.randint(0, 2)],
    )


def give(world, request, bits):
    """Draw the rules of one request. Returns its prompt, its output so far and those rules."""
    rng, (penalties, lists), req_idx = world.rng, world.rules, world.row[request]
    text = world.text[req_idx, : world.context[request] + world.fixed[request]].tolist()
    cut = max(len(text) - rng.randint(0, 6), 1)
    prompt, output, case = text[:cut], text[cut:], {}
    lists.prompt_len[req_idx] = cut

    def put(into, values):
        into.lengths[req_idx] = len(values)
        into.tokens[req_idx, : len(values)] = torch.tensor(list(values))

    if bits & PENALTIES:
        for name in ("repetition", "frequency", "presence"):
            getattr(penalties, name)[req_idx] = case[f"{name}_penalty"] = rng.uniform(0.5, 2)
        penalties.prompt_bin_mask[req_idx] = sum(1 << token for token in set(prompt))
        penalties.output_bin_counts[req_idx] = torch.tensor([*map(output.count, range(VOCAB))])
    if bits & LISTS:
        case |= draw_rules(rng, output)
        biases, words = case["logit_bias"], case["bad_word_ids"]
        put(lists.allowed, case["allowed_token_ids"])
        put(lists.stops, case["stop_token_ids"])
        put(lists.biased, biases)
        put(lists.bad_words, sum(words, []))
        lists.biases[req_idx, : len(biases)] = torch.tensor([*biases.values()])
        lists.min_len[req_idx] = cut + case["min_tokens"]
        lists.bad_words.lengths[req_idx] = len(words)
        lists.bad_word_offsets[req_idx, 1 : 1 + len(words)] = torch.tensor(
            [*map(len, words)]
        ).cumsum(0)
    return prompt, output, case


def with_trees(device, seed, bits):
    world = World(device, seed, VOCAB, tree=1, budget=24)
    world.upload(steered=bits, temperature=[0.0, 0.5, 1.0, 2.0, 0.0])
    world.fill_pool(4, 4)
    world.arrange(4, 4)
    share_budget(world.tree, world.batch, 4, 63)
    world.picks = LogitsRows.make(ROWS, TOKENS, world.device)
    lay_out(world.rows, world.picks, world.tree, world.batch, TOKENS)
    world.trees = [world.paths(i, world.tree.num_verified[i]) for i in range(3)] + [[()]]
    world.nodes = [(i, path) for i, paths in enumerate(world.trees) for path in paths]
    return world


def steer_all(world, raw):
    rows = world.picks.request[: len(raw)], world.picks.node[: len(raw)]
    return steer(raw, *rows, world.tree, world.batch, world.masks, world.rules).cpu()


@pytest.mark.parametrize("seed", range(4))
def test_nodes_are_steered_by_the_text_and_their_ancestors(device, seed):
    bits = [PENALTIES | LISTS | GRAMMAR, LISTS, PENALTIES, 0]
    bits = bits[seed:] + bits[:seed]
    world = with_trees(device, seed, [*bits, 0])
    given = [give(world, request, own) for request, own in enumerate(bits)]
    world.masks.lines[:4] = world.picks.cu_num_logits[:4, None] + torch.arange(64, device=device)
    world.masks.bits.random_(1 << VOCAB)
    raw = torch.randn(len(world.nodes), VOCAB, device=device)
    for index, (got, (request, path)) in enumerate(
        zip(steer_all(world, raw), world.nodes, strict=True)
    ):
        prompt, output, case = given[request]
        want = steered(raw[index], prompt, [*output, *path], **case)
        if bits[request] & GRAMMAR:
            want[int(world.masks.bits[index]) >> torch.arange(VOCAB) & 1 == 0] = -torch.inf
        torch.testing.assert_close(got, want / (float(world.batch.temperature[request]) or 1))


def forced_by_budget(text, budget):
    start, end = (bytes(text).rfind(bytes(marker)) for marker in (START, END))
    if start <= end or len(text) - start - len(START) < budget:
        return None
    begun = [n for n in range(1, len(FORCED_END)) if text[-n:] == FORCED_END[:n]]
    return FORCED_END[max(begun, default=0)]


def test_a_spent_thinking_budget_forces_the_end_marker(device):
    outcomes = set()
    for seed in range(3):
        world = with_trees(device, seed, [LISTS] * 5)
        lists = world.rules.lists
        markers = lists.thinking_start, lists.thinking_end, lists.forced_end
        for marker, tokens in zip(markers, (START, END, FORCED_END), strict=True):
            marker.tokens.copy_(torch.tensor(tokens))
        lists.thinking_budget.fill_(budget := 4 * seed)
        logits = steer_all(world, torch.zeros(len(world.nodes), VOCAB, device=device))
        for row, (request, path) in zip(logits, world.nodes, strict=True):
            text = world.text[world.row[request], : world.context[request] + world.fixed[request]]
            want = forced_by_budget([*text.tolist(), *path], budget)
            assert row.nonzero().flatten().tolist() == ([] if want is None else [want])
            outcomes.add(want)
    assert outcomes == {None, *FORCED_END}


def test_acceptance_stops_at_a_node_with_no_mask_and_counts_the_output(device):
    world = with_trees(device, 0, [GRAMMAR | PENALTIES] * 5)
    deepest = [max(paths, key=len) for paths in world.trees]
    assert all(len(path) >= 2 for path in deepest[:2])
    sampled = [(*deepest[request], 0, 0, 0, 0)[len(path)] for request, path in world.nodes]
    starts, masks = world.picks.cu_num_logits, world.masks
    masks.lines[:4], masks.bits[0] = 0, -1
    masks.lines[0, world.trees[0].index(deepest[0][:2])] = -1
    masks.lines[1, world.trees[1].index(deepest[1][:1])] = 1  # which allows nothing
    counts = world.rules.penalties.output_bin_counts
    accept(
        world.verdict,
        torch.tensor([*sampled, 0], device=device),
        starts,
        world.tree,
        world.batch,
        masks,
    )
    advance(world.batch, world.verdict, counts, ROWS)
    for request, output in enumerate([deepest[0][:2], deepest[1][:1], (*deepest[2], 0), (0,), ()]):
        assert world.verdict.num_sampled[request] == len(output)
        assert counts[world.row[request]].tolist() == [*map(output.count, range(VOCAB))]


@pytest.mark.parametrize("seed", range(3))
def test_the_drafter_anticipates_the_rules(device, seed):
    world, depth = World(device, seed, VOCAB), 3
    world.upload(steered=[PENALTIES | LISTS] * 5)
    given = [give(world, request, PENALTIES | LISTS) for request in range(3)]
    world.rules.lists.bad_words.lengths.zero_()  # only the first draft heeds those
    raw = torch.randn(3, depth, VOCAB, device=device)
    logits, state = raw.clone(), (world.pool, world.batch)
    steer_drafts(logits[:1], None, *state, world.rules.lists, None)
    steer_drafts(logits[1:], None, *state, world.rules.lists, None, first_request=1)
    for level in range(depth):
        here = shortlist(logits[:, level : level + 1], None, world.batch, level)
        expand(*state, world.rules.penalties, here, None, world.guide, level, 1)
    for request, (prompt, output, case) in enumerate(given):
        for row in raw[request]:
            output.append(int(steered(row, prompt, output, **case | {"bad_word_ids": ()}).argmax()))
        assert world.pool.token[request, :depth].tolist() == output[-depth:]


@pytest.mark.parametrize("depth", [0, 3])
def test_forced_text_is_drafted_first(device, depth):
    world = World(device, depth, VOCAB, tree=1, forced=1)
    drafts = world.fill_pool(depth, 4)
    forced = torch.randint(VOCAB, (ROWS, 10), dtype=torch.int32, device=device)
    forced[:, 0] = torch.tensor([6, 0, 6, 0, 0, 0])
    graft_forced(world.pool, world.batch, forced, span(depth, 4))
    world.arrange(depth, 4)
    text = tuple(forced[0, 1:7].tolist())
    prefixes = [text[:n] for n in range(7)]
    assert world.paths(0)[1] == text[:1]
    assert sorted(world.paths(0)) == sorted({*drafts[0], *prefixes})
    assert sorted(world.paths(1)) == sorted({*drafts[1], ()})


@pytest.mark.parametrize("rows", [1, 37])
def test_rows_are_grouped_by_adapter(device, rows):
    world, slots = World(device, rows), [2, -1, 0, 2, -1]
    world.upload(lora_slot=slots)
    request = torch.randint(5, (rows,), dtype=torch.int32, device=device)
    groups = AdapterGroups(*(request.new_zeros(n) for n in (rows, rows, 4, 4, 5)))
    group_by_adapter(groups, request, world.batch)
    wanted = [slots[at] for at in request.tolist()]
    assert groups.token_lora_mapping.tolist() == wanted
    found = {}
    for slot, count, start in zip(*(part.tolist() for part in groups[2:]), strict=False):
        order = groups.token_indices_sorted_by_lora_ids[start : start + count]
        found |= dict.fromkeys(order.tolist(), slot)
    assert found == dict(enumerate(wanted))
