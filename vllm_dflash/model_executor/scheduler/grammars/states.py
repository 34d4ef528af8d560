"""The states that requests have led a grammar through, so that later ones need no parser there.

The same text gives the same state, whatever is in its free strings. So a schema's answers pass
through few states, whose masks are remembered. Only text that the grammar itself spells leads to
a shared state: none tells of anyone's own words.
"""

import re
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
SETTLED = 4  # departures for each way out of a string, after which a new way is unlikely
LONGEST_TEXT = 256  # bytes between two strings, up to which a state is known by its text
_WORD = re.compile(rb"[\w\x80-\xff]+")
_ID = re.compile(rb"\xff\d+\xff")  # no UTF-8 text has this byte
# Whole characters of a string. Bytes that are none are decoded to surrogates.
_CONTENTS = re.compile(r'(?:[^"\\\ud800-\udfff]|\\["\\/bfnrt]|\\u(?![dD])[\da-fA-F]{4})*')


class State:
    def __init__(self, origin: "State | None" = None, text: bytes = b"") -> None:
        """It lies after `text` from the `origin`: the last free string, or the grammar's start."""
        self.origin = origin or self
        self.text = text
        self.ended = False
        self.in_string = False
        self.mask: bytes | None = None
        self.forced: list[int] | None = None
        self.by_token: dict[int, State] = {}  # the next ones
        self.by_text: dict[bytes, State] = {}  # those that have this one as their origin
        self.departures = 0

    def allows(self, token: int) -> bool:
        """False too while the mask is unknown."""
        return self.mask is not None and self.mask[token >> 3] >> (token & 7) & 1 > 0

    def is_settled(self) -> bool:
        """Never where there is a choice of words: a refused draft would show what others chose."""
        return self.in_string and 0 < SETTLED * len(self.by_token) <= self.departures

    def find(self, text: bytes) -> "State | None":
        """The state that this text leads to from the origin."""
        return self.origin.by_text.get(text) if text else self.origin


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
        """None if that takes the parser."""
        if self.stays(state, token):
            return state
        if known := state.by_token.get(token):
            return known
        return state.find(self.text_after(state, token)) if state.allows(token) else None

    def text_after(self, state: State, token: int) -> bytes:
        """From the state's origin, less what lies inside the origin's string."""
        text = state.text + self._spelling(token)
        if not state.origin.in_string or text.startswith(b'"'):
            return text
        rest = _CONTENTS.sub("", text.decode(errors="surrogateescape"), count=1)
        return rest.encode(errors="surrogateescape")

    def spells(self, state: State, token: int) -> bool:
        """Whether the grammar's source has each word up to this token, and none is a number."""
        words = _WORD.findall(_ID.sub(b"", state.text + self._spelling(token)))
        return all(word in self.words and not word.isdigit() for word in words)

    def _spelling(self, token: int) -> bytes:
        """With its id, where the parser may tell it from others that are spelled alike."""
        spelling = b"" if token in self.stops else self.vocab.spelling(token)
        by_text = spelling and self.strings and not self.strings.reads_ids
        return spelling if by_text else b"\xff%d\xff%s" % (token, spelling)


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
        stops = _stop_tokens(parser)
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


def _stop_tokens(parser: XgrammarGrammar | GuidanceGrammar) -> tuple[int, ...]:
    if isinstance(parser, XgrammarGrammar):
        return tuple(parser.matcher.stop_token_ids)
    return (parser.ll_tokenizer.eos_token,)
