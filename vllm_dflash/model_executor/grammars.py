"""The scheduler's grammars meet the drafted trees: text to draft, and a mask for each node."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from vllm_dflash.model_executor.messages import DraftTree, TreeMasks

MAX_THREADS = 16
KEPT_SPELLINGS = 4096
ROOT_ALONE = DraftTree([0], [0])


class Grammars:
    def __init__(self, manager: StructuredOutputManager, vocab_size: int) -> None:
        self.manager = manager
        self.bits = torch.empty(0, -(-vocab_size // 32), dtype=torch.int32, device="cpu")
        self.threads = ThreadPoolExecutor(MAX_THREADS - 1, "dflash-masks")
        self.spellings: dict[str, list[int]] = {}

    def forced_text(self, request: Request) -> list[int]:
        """The tokens that must come next, as far as the grammar leaves no choice of text."""
        grammar = request.structured_output_request.grammar
        if grammar.is_terminated() or self._reasons(request):
            return []
        if isinstance(grammar, GuidanceGrammar):
            return grammar.ll_matcher.compute_ff_tokens()
        if not isinstance(grammar, XgrammarGrammar):
            return []
        # Finding the text takes microseconds, and spelling it in tokens twenty times as long.
        with contextlib.suppress(UnicodeDecodeError):  # it begins or ends inside a character
            if (text := grammar.matcher.find_jump_forward_string()) not in self.spellings:
                if len(self.spellings) >= KEPT_SPELLINGS:
                    self.spellings.clear()
                self.spellings[text] = grammar.matcher.find_jump_forward_tokens()
            return self.spellings[text]
        return grammar.matcher.find_jump_forward_tokens()

    def masks(
        self, requests: Sequence[Request], trees: Mapping[str, DraftTree], most: int
    ) -> TreeMasks:
        """For each request's first `most` nodes. The result is valid until the next call."""
        req_ids = [request.request_id for request in requests]
        own = [trees.get(req_id, ROOT_ALONE) for req_id in req_ids]
        own = [DraftTree(tree.tokens[:most], tree.parents[:most]) for tree in own]
        sizes = [len(tree.tokens) for tree in own]
        if (total := sum(sizes)) > len(self.bits):
            self.bits = self.bits.new_empty(2 * total, self.bits.shape[1])
        jobs = zip(requests, own, self.bits[:total].split(sizes), strict=True)
        self._share(self._fill, sorted(jobs, key=lambda job: len(job[2])))
        return TreeMasks(req_ids, self.bits[:total].numpy(), sizes)

    def _share(self, work: Callable[..., None], jobs: list[tuple[Any, ...]]) -> None:
        """Last jobs first, on as many threads as there are cores: the matchers release the GIL."""

        def drain() -> None:
            while True:
                try:
                    job = jobs.pop()
                except IndexError:
                    return
                work(*job)

        count = min(len(jobs), len(os.sched_getaffinity(0)), MAX_THREADS)
        helpers = [self.threads.submit(drain) for _ in range(count - 1)]
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()

    def _reasons(self, request: Request, drafts: Sequence[int] = ()) -> bool:
        """Whether the grammar has yet to begin after these tokens, behind a reasoning parser."""
        return self.manager._get_constraint_bounds(request, drafts).constraint_start > len(drafts)

    def _fill(self, request: Request, tree: DraftTree, bits: Tensor) -> None:
        """A line of zeros rules its node out. Lines below such a node may hold anything."""
        grammar = request.structured_output_request.grammar
        if self._reasons(request):
            self._fill_while_reasoning(request, tree, bits)
        elif grammar.is_terminated():
            bits.fill_(-1)
        elif len(bits) == 1:
            grammar.fill_bitmask(bits, 0)
        elif isinstance(grammar, XgrammarGrammar):
            links = torch.tensor([*_links(tree), tree.tokens], device="cpu")
            grammar.matcher.traverse_draft_tree(*links, bits)
        else:
            _walk(grammar, request.request_id, tree.tokens, _links(tree), bits, 0)

    def _fill_while_reasoning(self, request: Request, tree: DraftTree, bits: Tensor) -> None:
        """A node that ends the reasoning is ruled out: the next step starts the grammar there."""
        lines = bits.numpy().view("uint32")
        lines[:] = 0xFFFFFFFF
        for token in self.manager._masked_reasoning_ends(request):
            lines[:, token >> 5] &= 0xFFFFFFFF ^ 1 << (token & 31)
        paths: list[list[int] | None] = [[]]
        for node in range(1, len(lines)):
            above = paths[tree.parents[node]]
            path = None if above is None else [*above, tree.tokens[node]]
            if path is not None and not self._reasons(request, path):
                lines[node], path = 0, None
            paths.append(path)


def _links(tree: DraftTree) -> tuple[list[int], list[int]]:
    """Each node's first child and next sibling; -1 for none."""
    children, siblings = [-1] * len(tree.tokens), [-1] * len(tree.tokens)
    for node in range(len(tree.tokens) - 1, 0, -1):
        parent = tree.parents[node]
        children[parent], siblings[node] = node, children[parent]
    return children, siblings


def _walk(
    grammar: Any,
    req_id: str,
    tokens: list[int],
    links: tuple[list[int], list[int]],
    bits: Tensor,
    node: int,
) -> None:
    """For any back end. The grammar has read up to this node, and is left so."""
    grammar.fill_bitmask(bits, node)
    children, siblings = links
    allowed, child = bits[node].numpy(), children[node]
    while child >= 0:
        token, usable = tokens[child], False
        if allowed[token >> 5] >> (token & 31) & 1 and grammar.accept_tokens(req_id, [token]):
            if usable := not grammar.is_terminated():
                _walk(grammar, req_id, tokens, links, bits, child)
            grammar.rollback(1)
        if not usable:
            bits[child] = 0
        child = siblings[child]
