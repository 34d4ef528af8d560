"""A request's grammar: its place among the known states, and a parser for where they run out."""

from typing import NamedTuple

from torch import Tensor
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from vllm_dflash.model_executor.messages import DraftTree
from vllm_dflash.model_executor.scheduler.grammars.states import (
    LONGEST_TEXT,
    Automata,
    Parser,
    State,
)

NEW_STATES = 64  # that one request may add. Text that goes on being new is unlikely to come again
MOST_UNREAD = 256  # tokens. A parser that catches up on more would stall the step


class Recalled(NamedTuple):
    """What is known of a tree's nodes."""

    masks: list[bytes | None]  # None for one that is ruled out or unknown
    unknown: dict[int, State | None]  # those that need the parser, parents first


class Cursor(StructuredOutputGrammar):
    def __init__(self, request: Request, parser: Parser, automata: Automata) -> None:
        self.req_id = request.request_id
        self.automata = automata
        self.automaton = automata.of(request, parser)
        self.state = self.automaton.start
        if request.num_output_tokens:  # the parser may have read them, so it could be anywhere
            self.state = State()
            self.state.ended = parser.is_terminated()
        self.new_states = 0
        self._parser = parser
        self._unread: list[int] = []
        self._lost = False  # the parser refused what another had accepted

    def parser(self) -> Parser:
        """Caught up with the request's output."""
        if self._unread:
            self._lost |= not self._parser.accept_tokens(self.req_id, self._unread)
            self._unread = []
        return self._parser

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        for count, token in enumerate(tokens, 1):
            state = self.state
            if state.ended:
                break
            if self.automaton.stays(state, token):
                continue
            if known := self.automaton.after(state, token):
                self._unread.append(token)
            elif not self.parser().accept_tokens(request_id, [token]) or self._lost:
                return False
            state.departures += 1
            self.state = known or self._add_state(token, last=count == len(tokens))
        if len(self._unread) > MOST_UNREAD:
            self.parser()
        return not self._lost

    def _add_state(self, token: int, last: bool) -> State:
        """For where the parser now is. A state of our own is examined only if a step ends there."""
        before = self.state
        automaton = self.automaton
        shared = self.new_states < NEW_STATES and automaton.spells(before, token)
        text = automaton.text_after(before, token)
        if (state := before.find(text)) is None:
            state = State(before.origin, text) if len(text) <= LONGEST_TEXT else State()
            state.ended = self._parser.is_terminated()
            strings = automaton.strings
            if strings and not state.ended and (shared or last) and strings.is_inside(self._parser):
                self._enter_string(state, strings.mask(self._parser))
            if shared and strings and (state.in_string or strings.cuts_alike):
                before.origin.by_text[text] = state
        if shared:
            before.by_token[token] = state
            self.new_states += 1
            self.automata.num_states += 1
        return state

    def _enter_string(self, state: State, mask: bytes) -> None:
        if self._is_sound():
            state.origin = state
            state.text = b""
            state.in_string = True
            state.mask = self.automata.keep(mask)
            state.forced = []

    def _is_sound(self) -> bool:
        """llguidance gives up on work that is beyond its limits, and then allows only an end."""
        parser = self._parser
        failed = isinstance(parser, GuidanceGrammar) and parser.ll_matcher.is_error()
        return not (failed or self._lost)

    def recall(self, tree: DraftTree) -> Recalled:
        after = self.automaton.after
        masks = [self.state.mask]
        unknown: dict[int, State | None] = {} if self.state.mask else {0: self.state}
        states: list[State | None] = [self.state]
        for node in range(1, len(tree.tokens)):
            token = tree.tokens[node]
            parent = tree.parents[node]
            above = states[parent]
            state = None
            if parent in unknown:
                state = unknown[node] = above and after(above, token)
            elif above and above.allows(token):
                state = after(above, token)
                if state and state.ended:
                    state = None
                elif not (state.mask if state else above.is_settled()):
                    unknown[node] = state
            states.append(state)
            masks.append(state.mask if state and node not in unknown else None)
        return Recalled(masks, unknown)

    def remember(self, state: State, mask: bytes | None) -> None:
        if mask and state.mask is None and self._is_sound():
            state.mask = self.automata.keep(mask)

    # The rest of vLLM's interface.

    def is_terminated(self) -> bool:
        return self.state.ended

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return self.parser().validate_tokens(tokens)

    def fill_bitmask(self, bitmask: Tensor, batch_index: int) -> None:
        self.parser().fill_bitmask(bitmask, batch_index)

    def rollback(self, num_tokens: int) -> None:
        raise RuntimeError("Drafts go to the parser itself: see `ready_to_roll_back`.")

    def reset(self) -> None:
        self._parser.reset()
        self._unread.clear()
        self.state = self.automaton.start
