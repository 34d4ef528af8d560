"""A back end's spelling of each token."""

import re
from functools import cache

import numpy as np
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

MOST_WORDS = 128  # a mask with more nonzero words than this leaves a choice of text
# Bytes that are no whole character are decoded to surrogates.
_ORDINARY = re.compile(r'[^\x00-\x1f"\\\ud800-\udfff]+')


class Vocabulary:
    """Read a token at a time: xgrammar's public list would stop the engine for most of a second."""

    def __init__(self, parser: XgrammarGrammar | GuidanceGrammar) -> None:
        if isinstance(parser, XgrammarGrammar):
            spellings = parser.ctx.tokenizer_info._handle.decoded_vocab()
            self.size = len(spellings)
            self._read = spellings.__getitem__
        else:
            tokenizer = parser.ll_tokenizer
            self.size = tokenizer.vocab_size
            self._read = lambda token: tokenizer.decode_bytes([token])
        self.spelling = cache(self._spelling)
        self.is_ordinary = cache(self._is_ordinary)

    def _spelling(self, token: int) -> bytes:
        return bytes(self._read(token)) if token < self.size else b""

    def _is_ordinary(self, token: int) -> bool:
        """Whole characters, none of which a JSON string has to escape."""
        return bool(_ORDINARY.fullmatch(self._spelling(token).decode(errors="surrogateescape")))

    def only_choice(self, mask: np.ndarray) -> int | None:
        """The longest token in a mask of 32-bit words, if all the others are its beginnings."""
        words = np.flatnonzero(mask != 0)
        if len(words) > MOST_WORDS:
            return None
        bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
        tokens = words[bits >> 5] * 32 + (bits & 31)
        allowed = tokens[tokens < self.size].tolist()  # the last word may have spare bits set
        if not allowed:
            return None
        texts = [self.spelling(token) for token in allowed]
        longest = max(texts, key=len)
        return allowed[texts.index(longest)] if all(map(longest.startswith, texts)) else None
