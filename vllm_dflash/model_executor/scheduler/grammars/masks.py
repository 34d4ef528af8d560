"""What the scheduler asks of the grammars in a captured step."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from vllm_dflash.model_executor.messages import DraftTree, TreeMasks
from vllm_dflash.model_executor.scheduler.grammars import tree_walks
from vllm_dflash.model_executor.scheduler.grammars.cursor import Cursor
from vllm_dflash.model_executor.scheduler.grammars.forced import ForcedTexts
from vllm_dflash.model_executor.scheduler.grammars.jobs import Job, Jobs, mask_threads
from vllm_dflash.model_executor.scheduler.grammars.lines import Lines
from vllm_dflash.model_executor.scheduler.grammars.states import Automata

if TYPE_CHECKING:
    from vllm.config import VllmConfig

TIME_LIMIT = 0.02  # seconds a step for one request's drafts, which hold up the whole batch
# With cores to spare, a tree is cut into parts of at least this size.
MAX_PARTS = 8
PART_NODES = 4
ROOT_ALONE = DraftTree([0], [0])
NO_MASK = -1  # in place of a line's number. Such a node is not accepted


class Grammars:
    def __init__(self, manager: StructuredOutputManager, config: "VllmConfig", timed: bool) -> None:
        self.manager = manager
        self.vocab_size = config.model_config.get_vocab_size()
        self.forced = ForcedTexts(self.vocab_size, config.num_speculative_tokens)
        self.automata = Automata()
        self.lines = Lines(self.vocab_size, config.max_concurrent_batches)
        self.jobs = Jobs(TIME_LIMIT if timed else math.inf)
        self.special: frozenset[int] | None = None  # tokens that spell no text

    def track(self, request: Request) -> None:
        """Puts a `Cursor` in place of its grammar, if that is xgrammar's or llguidance's."""
        state = request.structured_output_request
        if type(state.grammar) in (XgrammarGrammar, GuidanceGrammar):
            state.grammar = Cursor(request, state.grammar, self.automata)

    def forced_text(self, request: Request) -> list[int]:
        """The tokens that must come next, as far as the grammar leaves no choice of text."""
        cursor = request.structured_output_request.grammar
        if not isinstance(cursor, Cursor) or cursor.is_terminated():
            return []
        state = cursor.state
        if request.request_id in self.jobs.slow or state.forced == [] or self._reasons(request):
            return []
        if state.forced is None:
            state.forced = self.forced.of(request, cursor.parser(), self.jobs.time_limit)
        return state.forced

    def masks(
        self, requests: Sequence[Request], trees: Mapping[str, DraftTree], most: int
    ) -> TreeMasks:
        """For each request's first `most` nodes."""
        req_ids = [request.request_id for request in requests]
        own = [trees.get(req_id, ROOT_ALONE) for req_id in req_ids]
        own = [DraftTree(tree.tokens[:most], tree.parents[:most]) for tree in own]
        sizes = [len(tree.tokens) for tree in own]
        self.lines.start(sum(sizes))
        numbers: list[list[int]] = []  # of each request's lines
        unknown: dict[int, Cursor] = {}  # by position
        jobs: list[Job] = []
        for request, tree in zip(requests, own, strict=True):
            grammar = request.structured_output_request.grammar
            if self._reasons(request):
                numbers.append(self._while_reasoning(request, tree))
            elif grammar.is_terminated():
                numbers.append([self.lines.add(_all_but(self.vocab_size, ()))] * len(tree.tokens))
            elif not isinstance(grammar, Cursor):
                first, bits = self.lines.reserve(len(tree.tokens))
                walk = partial(tree_walks.walk, grammar, request.request_id, tree, bits)
                jobs.append(Job(request.request_id, len(bits), walk))
                numbers.append(list(range(first, first + len(bits))))
            elif known := grammar.known_masks(tree):
                numbers.append(self._add(known, tree))
            else:
                unknown[len(numbers)] = grammar
                numbers.append([])
        cores = mask_threads()
        parts = max(1, min(cores // max(len(unknown), 1), MAX_PARTS))
        results = {i: self._walk(cursor, own[i], parts, jobs) for i, cursor in unknown.items()}
        self.jobs.run(jobs, cores)
        for position, result in results.items():
            numbers[position] = result()
        width = max(sizes, default=1)
        table = np.array([row + [NO_MASK] * (width - len(row)) for row in numbers], dtype=np.int32)
        return TreeMasks(req_ids, self.lines.bits[: self.lines.used], table.reshape(-1, width))

    def _add(self, masks: Sequence[bytes | None], tree: DraftTree) -> list[int]:
        numbers: list[int] = []
        for mask, parent in zip(masks, tree.parents, strict=True):
            if numbers and mask is masks[parent]:
                numbers.append(numbers[parent])
            else:
                numbers.append(NO_MASK if mask is None else self.lines.add(mask))
        return numbers

    def _walk(
        self, cursor: Cursor, whole: DraftTree, parts: int, jobs: list[Job]
    ) -> Callable[[], list[int]]:
        """Adds the jobs that make a tree's masks. After them, the result numbers its lines."""
        tree, nodes = cursor.shorten(whole)
        size = len(tree.tokens)
        parser = cursor.parser()
        if isinstance(parser, GuidanceGrammar):
            found: list[bytes | None] = []
            walk = partial(tree_walks.walk_copies, parser, tree, found, cursor.state.mask)
            jobs.append(Job(cursor.req_id, size, walk))
        else:
            first, bits = self.lines.reserve(size)
            jobs += self._walks(cursor.req_id, parser, tree, bits, parts)

        def result() -> list[int]:
            numbers: Sequence[int]
            if isinstance(parser, GuidanceGrammar):
                cursor.remember(tree, found.__getitem__)
                numbers = self._add(found, tree)
            else:
                cursor.remember(tree, lambda i: bits[i].tobytes() if bits[i].any() else None)
                numbers = range(first, first + size)
            return [NO_MASK if node < 0 else numbers[node] for node in nodes]

        return result

    def _walks(
        self, req_id: str, grammar: XgrammarGrammar, tree: DraftTree, bits: np.ndarray, parts: int
    ) -> list[Job]:
        matcher = grammar.matcher
        size = max(-(-len(bits) // parts), PART_NODES)
        if size >= len(bits):
            return [Job(req_id, len(bits), partial(tree_walks.walk_natively, matcher, tree, bits))]
        if self.special is None:
            self.special = frozenset(grammar.ctx.tokenizer_info.special_token_ids)
        # Depth first, so that a part's nodes share most of their ancestors.
        paths = sorted(tree_walks.paths_of(tree))
        cuts = [paths[first : first + size] for first in range(0, len(paths), size)]
        walk = partial(tree_walks.walk_part, matcher, tree)
        return [Job(req_id, len(cut), partial(walk, cut, self.special, bits)) for cut in cuts]

    def _reasons(self, request: Request) -> bool:
        """Whether the grammar has yet to begin, behind a reasoning parser."""
        return self.manager._get_constraint_bounds(request, ()).constraint_start > 0

    def _while_reasoning(self, request: Request, tree: DraftTree) -> list[int]:
        """A node that ends the reasoning is ruled out: the next step starts the grammar there."""
        mask = _all_but(self.vocab_size, self.manager._masked_reasoning_ends(request))
        numbers = [self.lines.add(mask)] * len(tree.tokens)
        inner = set(tree.parents)
        for node, path in enumerate(tree_walks.paths_of(tree)):
            if node not in inner:
                drafts = [tree.tokens[each] for each in path]
                start = self.manager._get_constraint_bounds(request, drafts).constraint_start
                if start <= len(path):
                    numbers[path[start - 1]] = NO_MASK
        return numbers

    def shutdown(self) -> None:
        self.jobs.shutdown()


@lru_cache(16)
def _all_but(vocab_size: int, tokens: tuple[int, ...]) -> bytes:
    allowed = np.ones(-(-vocab_size // 32) * 32, dtype=np.uint8)
    allowed[list(tokens)] = 0
    return np.packbits(allowed, bitorder="little").tobytes()
