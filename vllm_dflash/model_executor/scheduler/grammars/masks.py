"""What the scheduler asks of the grammars in a captured step."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from vllm_dflash.model_executor.messages import DraftTree, TreeMasks
from vllm_dflash.model_executor.scheduler.grammars import tree_walks
from vllm_dflash.model_executor.scheduler.grammars.cursor import Cursor, Recalled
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


class Walk(NamedTuple):
    """A request's tree that needs its parser."""

    position: int
    cursor: Cursor
    tree: DraftTree
    recalled: Recalled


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
            vocab = cursor.automaton.vocab
            state.forced = self.forced.of(request, cursor.parser(), vocab, self.jobs.time_limit)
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
        walks: list[Walk] = []
        jobs: list[Job] = []
        for request, tree in zip(requests, own, strict=True):
            grammar = request.structured_output_request.grammar
            if self._reasons(request):
                numbers.append(self._while_reasoning(request, tree))
            elif grammar.is_terminated():
                numbers.append([self.lines.add(_all_but(self.vocab_size, ()))] * len(tree.tokens))
            elif not isinstance(grammar, Cursor):
                first, bits = self.lines.reserve(len(tree.tokens))
                fill = partial(tree_walks.walk, grammar, request.request_id, tree, bits)
                jobs.append(Job(request.request_id, len(bits), fill))
                numbers.append(list(range(first, first + len(bits))))
            elif (recalled := grammar.recall(tree)).unknown:
                walks.append(Walk(len(numbers), grammar, tree, recalled))
                numbers.append([])
            else:
                numbers.append(self._add(recalled.masks, tree))
        cores = mask_threads()
        parts = max(1, min(cores // max(len(walks), 1), MAX_PARTS))
        lines = [self._plan(walk, parts, jobs) for walk in walks]
        self.jobs.run(jobs, cores)
        for walk, filled in zip(walks, lines, strict=True):
            numbers[walk.position] = self._finish(walk, filled)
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

    def _plan(self, walk: Walk, parts: int, jobs: list[Job]) -> dict[int, int]:
        """Adds the jobs that make the unknown masks. Returns the nodes' lines that they fill."""
        if isinstance(parser := walk.cursor.parser(), XgrammarGrammar):
            return self._plan_lines(walk, parser, parts, jobs)
        fill = partial(tree_walks.walk_copies, parser, walk.tree, *walk.recalled)
        jobs.append(Job(walk.cursor.req_id, len(walk.recalled.unknown), fill))
        return {}

    def _plan_lines(
        self, walk: Walk, parser: XgrammarGrammar, parts: int, jobs: list[Job]
    ) -> dict[int, int]:
        _, cursor, tree, (_, unknown) = walk
        job = partial(Job, cursor.req_id)
        first, bits = self.lines.reserve(len(unknown))
        size = max(-(-len(bits) // parts), PART_NODES)
        if len(tree.tokens) == len(bits) <= size:
            jobs.append(
                job(len(bits), partial(tree_walks.walk_natively, parser.matcher, tree, bits))
            )
            return {node: first + node for node in unknown}
        if self.special is None:
            self.special = frozenset(parser.ctx.tokenizer_info.special_token_ids)
        # Depth first, so that a part's nodes share most of their ancestors.
        every = tree_walks.paths_of(tree)
        paths = sorted(every[node] for node in unknown)
        part = partial(tree_walks.walk_part, parser.matcher, tree)
        for at in range(0, len(paths), size):
            cut = paths[at : at + size]
            jobs.append(job(len(cut), partial(part, cut, self.special, bits[at : at + size])))
        return {path[-1] if path else 0: first + line for line, path in enumerate(paths)}

    def _finish(self, walk: Walk, filled: Mapping[int, int]) -> list[int]:
        """The numbers of the tree's lines. The cursor learns the new masks."""
        _, cursor, tree, (masks, unknown) = walk
        numbers = self._add(masks, tree)
        for node, line in filled.items():
            numbers[node] = line
        for node, state in unknown.items():
            # Only a state that some request has passed before is likely to come again. Below a
            # node that the walk did not reach, a line may hold anything.
            if state and state.departures and (node == 0 or masks[tree.parents[node]]):
                if node in filled and (bits := self.lines.bits[filled[node]]).any():
                    masks[node] = bits.tobytes()
                cursor.remember(state, masks[node])
        return numbers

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
