"""On the fallback, vLLM takes each grammar through the drafts and then rolls it back."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from vllm.v1.request import Request
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar

from vllm_dflash.model_executor.scheduler.grammars.cursor import Cursor
from vllm_dflash.model_executor.scheduler.grammars.states import Parser


class Disposable(GuidanceGrammar):
    def rollback(self, num_tokens: int) -> None:
        """Some of llguidance's grammars cannot, and nothing reads this copy again."""


def _for_drafts(cursor: Cursor) -> Parser:
    if isinstance(own := cursor.parser(), GuidanceGrammar):
        return Disposable(**vars(own) | {"ll_matcher": own.ll_matcher.deep_copy()})
    return own


@contextmanager
def ready_to_roll_back(requests: Iterable[Request]) -> Iterator[None]:
    kept = []
    for request in requests:
        state = request.structured_output_request
        if isinstance(state.grammar, Cursor):
            kept.append((state, state.grammar))
            state.grammar = _for_drafts(state.grammar)
    try:
        yield
    finally:
        for state, cursor in kept:
            state.grammar = cursor
