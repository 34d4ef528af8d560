"""The tokens that a grammar forces next. They are only drafts, so a wrong one does no harm."""

import re
import time
from typing import NamedTuple

import numpy as np
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from vllm_dflash.model_executor.scheduler.grammars.states import Parser
from vllm_dflash.model_executor.scheduler.grammars.vocabulary import Vocabulary

KEPT_STATES = 16384
MOST_WORDS = 128  # a mask with more nonzero words than this leaves a choice of text
_POSITIONS = re.compile(r"[0-9]+ steps|pos=[0-9]+")


class Forced(NamedTuple):
    tokens: list[int]
    text: bytes


NOTHING = Forced([], b"")


class ForcedTexts:
    """xgrammar's own search runs to the end of the forced text, which may have none. So we read
    the text off its masks, as far as a draft can go, and remember it by the parser's state."""

    def __init__(self, vocab_size: int, max_draft_len: int) -> None:
        self.max_draft_len = max_draft_len
        self.mask = np.zeros((1, -(-vocab_size // 32)), dtype=np.int32)
        self.known: dict[int, Forced] = {}

    def of(
        self, request: Request, grammar: Parser, vocab: Vocabulary, time_limit: float
    ) -> list[int]:
        if isinstance(grammar, GuidanceGrammar):
            # On a copy: llguidance ends a long search by leaving the matcher in error.
            return grammar.ll_matcher.deep_copy().compute_ff_tokens()[: self.max_draft_len]
        return self._recall(request, grammar, vocab, time_limit)

    def _recall(
        self, request: Request, grammar: XgrammarGrammar, vocab: Vocabulary, time_limit: float
    ) -> list[int]:
        structured = request.structured_output_request
        state = _POSITIONS.sub("", grammar.matcher._debug_print_internal_state())
        key = hash((structured.structured_output_key, request.cache_salt, state))
        forced = self.known.get(key)
        # The state names the innermost rules only, and the text may run on into their callers.
        if forced is None or (forced.tokens and not _allows(grammar, forced.text)):
            if len(self.known) >= KEPT_STATES:
                self.known.clear()
            forced = self.known[key] = self._search(
                grammar, vocab, time.perf_counter() + time_limit
            )
        return forced.tokens

    def _search(self, grammar: XgrammarGrammar, vocab: Vocabulary, deadline: float) -> Forced:
        matcher = grammar.matcher
        tokens: list[int] = []
        while len(tokens) < self.max_draft_len and time.perf_counter() < deadline:
            if matcher.is_completed():
                break
            matcher.fill_next_token_bitmask(self.mask)
            token = self._only_choice(vocab)
            if token is None or not matcher.accept_token(token):
                break
            tokens.append(token)
        if not tokens:
            return NOTHING
        matcher.rollback(len(tokens))
        return Forced(tokens, b"".join(map(vocab.spelling, tokens)))

    def _only_choice(self, vocab: Vocabulary) -> int | None:
        """The longest token in `mask`, if all the others are its beginnings."""
        words = np.flatnonzero(self.mask[0] != 0)
        if len(words) > MOST_WORDS:
            return None
        bits = np.flatnonzero(np.unpackbits(self.mask[0, words].view(np.uint8), bitorder="little"))
        tokens = words[bits >> 5] * 32 + (bits & 31)
        allowed = tokens[tokens < vocab.size].tolist()  # the last word may have spare bits set
        if not allowed:
            return None
        texts = [vocab.spelling(token) for token in allowed]
        longest = max(texts, key=len)
        return allowed[texts.index(longest)] if all(map(longest.startswith, texts)) else None


def _allows(grammar: XgrammarGrammar, text: bytes) -> bool:
    if allowed := grammar.matcher.accept_string(text):
        grammar.matcher.rollback(1)
    return allowed
