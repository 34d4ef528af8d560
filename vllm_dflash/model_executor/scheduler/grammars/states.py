"""The states that requests have led a grammar through, so that later ones need no parser there.

The same tokens give the same state, and so does the same text with other contents in its free
strings. So a schema's answers pass through few states, whose masks are remembered.
Only text that the grammar itself spells leads to a shared state: none tells of anyone's own words.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from vllm.v1.request import Request
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from vllm_dflash.model_executor.scheduler.grammars.strings import FreeStrings, free_strings
from vllm_dflash.model_executor.scheduler.grammars.vocabulary import Vocabulary

Parser: TypeAlias = XgrammarGrammar | GuidanceGrammar

# With more than any of these, everything is forgotten.
KEPT_GRAMMARS = 128
KEPT_STATES = 1 << 16
KEPT_MASKS = 1024
LONGEST_SOURCE = 1 << 17  # characters. Reading a grammar's rules holds up one step
SETTLED = 4  # departures for each way out of a state, after which a new way is unlikely
_CONTENTS = re.compile(rb'(?:[^"\\\xff]|\\[^\xff])*')  # of a string. No UTF-8 text has \xff
_WORD = re.compile(rb"[\w\x80-\xff]+")


@dataclass(eq=False, slots=True)
class State:
    ended: bool = False
    in_string: bool = False
    mask: bytes | None = None
    forced: list[int] | None = None
    one_text: bool = False  # the mask leaves only a choice of how to cut it into tokens
    next: dict[int, "State"] = field(default_factory=dict)  # by token
    next_strings: dict[bytes, "State"] = field(default_factory=dict)  # by the text before each
    departures: int = 0

    def allows(self, token: int) -> bool:
        """False too while the mask is unknown."""
        return self.mask is not None and self.mask[token >> 3] >> (token & 7) & 1 > 0

    def is_settled(self) -> bool:
        """Never where there is a choice of words: a refused draft would show what others chose."""
        usual = 0 < SETTLED * len(self.next) <= self.departures
        return usual and (self.in_string or self.one_text)


class Automaton(NamedTuple):
    """What is known of one grammar."""

    start: State
    words: bytes  # the grammar's source, and JSON's own
    strings: FreeStrings | None
    vocab: Vocabulary
    stops: tuple[int, ...]  # tokens that the parser reads by their ids

    def stays(self, state: State, token: int) -> bool:
        """Whether the token is allowed, and leaves the parser as it was."""
        ordinary = state.in_string and self.vocab.is_ordinary(token)
        return ordinary and state.allows(token) and token not in self.stops

    def after(self, state: State, token: int) -> State | None:
        return state if self.stays(state, token) else state.next.get(token)

    def spells(self, tokens: list[int]) -> bool:
        """Whether the grammar's source has each word of their text, and none is a number."""
        words = _WORD.findall(b"".join(map(self.vocab.spelling, tokens)))
        return all(word in self.words and not word.isdigit() for word in words)

    def text_after(self, state: State, tokens: list[int]) -> bytes:
        """The tokens' text, less the part that lies in the state's string."""
        by_id = self.strings is not None and self.strings.reads_ids
        spellings = (b"" if by_id else self.vocab.spelling(token) for token in tokens)
        pairs = zip(spellings, tokens, strict=True)
        text = b"".join(spelling or b"\xff%d\xff" % token for spelling, token in pairs)
        return _CONTENTS.sub(b"", text, count=1) if state.in_string else text


class Automata:
    """Requests keep what they hold when this forgets it."""

    def __init__(self) -> None:
        self.known: dict[tuple[object, ...], Automaton] = {}
        self.masks: dict[bytes, bytes] = {}  # equal ones are kept once
        self.num_states = 0
        self.vocabs: dict[type, Vocabulary] = {}

    def of(self, request: Request, parser: Parser) -> Automaton:
        source = request.structured_output_request.structured_output_key
        if (kind := type(parser)) not in self.vocabs:
            self.vocabs[kind] = Vocabulary(parser)
        vocab = self.vocabs[kind]
        stops = tuple(parser.matcher.stop_token_ids) if isinstance(parser, XgrammarGrammar) else ()
        if len(source[1]) > LONGEST_SOURCE:
            return Automaton(State(), b"", None, vocab, stops)
        if len(self.known) >= KEPT_GRAMMARS or self.num_states >= KEPT_STATES:
            self._forget()
        # Speed would tell one tenant what another was answered, so a salt keeps them apart.
        key = kind, source, stops, request.cache_salt
        if key not in self.known:
            words = f"{source[1]} true false null".encode(errors="replace")
            self.known[key] = Automaton(State(), words, free_strings(parser, source), vocab, stops)
        return self.known[key]

    def keep(self, mask: bytes) -> bytes:
        if len(self.masks) >= KEPT_MASKS:
            self._forget()
        return self.masks.setdefault(mask, mask)

    def _forget(self) -> None:
        self.known.clear()
        self.masks.clear()
        self.num_states = 0
