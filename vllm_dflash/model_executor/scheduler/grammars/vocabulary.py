"""A back end's spelling of each token."""

import re
from functools import cache

from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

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
