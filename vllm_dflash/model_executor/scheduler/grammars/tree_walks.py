"""Ways to take a grammar through a drafted tree, making the mask of each node that it allows.

A line of zeros rules its node out. Lines below such a node may hold anything. The root always gets
its mask, but a node that is not reached by the deadline is ruled out. No grammar moves on.
"""

import time
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar

from vllm_dflash.model_executor.messages import DraftTree


def paths_of(tree: DraftTree) -> list[tuple[int, ...]]:
    """The nodes that lead to each node, itself included and the root left out."""
    paths: list[tuple[int, ...]] = [()]
    for node in range(1, len(tree.tokens)):
        paths.append((*paths[tree.parents[node]], node))
    return paths


def walk_natively(matcher: Any, tree: DraftTree, bits: np.ndarray, deadline: float) -> None:
    """xgrammar's own walk, on one thread."""
    if len(bits) == 1:
        matcher.fill_next_token_bitmask(bits)
        return
    children, siblings, tokens = np.array([*_links(tree), tree.tokens])
    seconds = max(deadline - time.perf_counter(), 1e-9)  # 0 would mean no limit
    if not matcher.traverse_draft_tree(children, siblings, tokens, bits, seconds):
        bits[1:] = 0


def walk_part(
    matcher: Any,
    tree: DraftTree,
    paths: Sequence[tuple[int, ...]],
    special: Container[int],
    bits: np.ndarray,
    deadline: float,
) -> None:
    """A line for each path, on a copy of an xgrammar matcher. It complains of `special` tokens."""
    matcher = matcher.fork()
    read: list[int] = []
    refused: set[int] = set()
    for line, path in enumerate(paths):
        if path and time.perf_counter() > deadline:
            refused.add(path[-1])
        if refused.isdisjoint(path):
            shared = sum(ours == theirs for ours, theirs in zip(read, path, strict=False))
            if shared < len(read):
                matcher.rollback(len(read) - shared)
                del read[shared:]
            for node in path[shared:]:
                if (token := tree.tokens[node]) not in special and matcher.accept_token(token):
                    read.append(node)
                    if not matcher.is_terminated():
                        continue
                refused.add(node)
                break
        if refused.isdisjoint(path):
            matcher.fill_next_token_bitmask(bits, line)
        else:
            bits[line] = 0


def walk_copies(
    grammar: GuidanceGrammar,
    tree: DraftTree,
    masks: list[bytes | None],
    nodes: Container[int],
    deadline: float,
) -> None:
    """Fills in these nodes' masks, or leaves None. One that equals its parent's is that object.

    llguidance cannot roll back under `stop=` or `max_tokens=`, and never leaves an error.
    """
    if 0 in nodes:
        masks[0] = grammar.ll_matcher.compute_bitmask()
        grammar.check_error()
    end = grammar.ll_tokenizer.eos_token
    last_child: dict[int, int] = {}  # on the way to one of the nodes
    way = []
    for node in range(len(tree.tokens) - 1, 0, -1):
        if node in nodes or node in last_child:
            last_child.setdefault(tree.parents[node], node)
            way.append(node)
    matchers = {0: grammar.ll_matcher}
    for node in reversed(way):
        token = tree.tokens[node]
        parent = tree.parents[node]
        above = masks[parent]
        allowed = parent in matchers and above and above[token >> 3] >> (token & 7) & 1
        if allowed and token != end and time.perf_counter() < deadline:
            matcher = matchers[parent]
            if parent == 0 or last_child[parent] != node:
                matcher = matcher.deep_copy()
            matcher.consume_token(token)
            matchers[node] = matcher
            if node in nodes:
                mask = matcher.compute_bitmask()
                masks[node] = None if matcher.is_error() else above if mask == above else mask


def walk(grammar: Any, req_id: str, tree: DraftTree, bits: np.ndarray, deadline: float) -> None:
    """For any of vLLM's back ends that can roll back."""
    children, siblings = _links(tree)

    def visit(node: int) -> None:
        grammar.fill_bitmask(torch.from_numpy(bits), node)
        allowed = bits[node]
        child = children[node]
        while child >= 0:
            token = tree.tokens[child]
            usable = False
            wanted = allowed[token >> 5] >> (token & 31) & 1 and time.perf_counter() < deadline
            if wanted and grammar.accept_tokens(req_id, [token]):
                if usable := not grammar.is_terminated():
                    visit(child)
                grammar.rollback(1)
            if not usable:
                bits[child] = 0
            child = siblings[child]

    visit(0)


def _links(tree: DraftTree) -> tuple[list[int], list[int]]:
    """Each node's first child and next sibling; -1 for none."""
    children = [-1] * len(tree.tokens)
    siblings = [-1] * len(tree.tokens)
    for node in range(len(tree.tokens) - 1, 0, -1):
        parent = tree.parents[node]
        siblings[node] = children[parent]
        children[parent] = node
    return children, siblings
