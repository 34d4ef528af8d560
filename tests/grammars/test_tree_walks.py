"""Each way to walk a tree gives a node the mask that its own text would get."""

import random
import time

import pytest
import torch

from tests.support import target, tiny
from vllm_dflash.model_executor.messages import DraftTree
from vllm_dflash.model_executor.scheduler.grammars.tree_walks import (
    paths_of,
    walk,
    walk_natively,
    walk_part,
)

A, B = tiny.LIVE


@pytest.mark.parametrize("way", ["natively", "in parts", "any back end"])
@pytest.mark.parametrize(("seed", "seconds"), [(0, 60), (1, 60), (2, 60), (0, -1)])
def test_allowed_nodes_get_their_masks_and_others_are_ruled_out(way, seed, seconds, capfd):
    import xgrammar
    from transformers import AutoTokenizer
    from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

    info = xgrammar.TokenizerInfo.from_huggingface(AutoTokenizer.from_pretrained(target()))
    compiled = xgrammar.GrammarCompiler(info).compile_regex("[ab](a|bb){0,3}")
    rng, tree = random.Random(seed), DraftTree([0, A, B], [0, 0, 0])
    for node in range(3, 64):
        tree.tokens.append(rng.choice([A, A, A, B, B, B, 50, tiny.EOS, 0]))
        tree.parents.append(rng.randrange(node))
    matcher, bits = xgrammar.GrammarMatcher(compiled), xgrammar.allocate_token_bitmask(64, 128)
    paths, special = paths_of(tree), info.special_token_ids
    capfd.readouterr()
    deadline = time.perf_counter() + seconds
    if way == "natively":
        walk_natively(matcher, tree, bits.numpy(), deadline)
    elif way == "any back end":
        walk(XgrammarGrammar(tiny.VOCAB, matcher, compiled), "id", tree, bits.numpy(), deadline)
    else:
        ordered, lines = sorted(paths), bits.numpy().copy()
        for first in range(0, 64, 5):
            cut = slice(first, first + 5)
            walk_part(matcher, tree, ordered[cut], special, lines[cut], deadline)
        bits.numpy()[[path[-1] if path else 0 for path in ordered]] = lines
    assert not capfd.readouterr().err

    want, usable = torch.empty_like(bits), []
    for node, path in enumerate(paths):
        own = matcher.fork()  # the walk has left it at the root
        usable.append(all(own.accept_token(tree.tokens[n]) for n in path))
        usable[node] &= not own.is_terminated()
        if usable[node] and (seconds > 0 or node == 0):
            own.fill_next_token_bitmask(want, node)
            assert bits[node].equal(want[node])
        elif usable[tree.parents[node]] and (seconds > 0 or len(path) == 1):
            assert not bits[node].any()
    assert 4 < sum(usable) < 64
