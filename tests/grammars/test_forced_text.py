"""Forced text is found as far as a draft can go, and no further."""

import math
from types import SimpleNamespace

import pytest

from tests.support import target, tiny
from vllm_dflash.model_executor.scheduler.grammars import forced
from vllm_dflash.model_executor.scheduler.grammars.vocabulary import Vocabulary

DEPTH = 7


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(target())


def request_with(tokenizer, source, read=""):
    import xgrammar
    from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    compiled = xgrammar.GrammarCompiler(info).compile_grammar(source)
    grammar = XgrammarGrammar(tiny.VOCAB, xgrammar.GrammarMatcher(compiled), compiled)
    assert grammar.matcher.accept_string(read)
    structured = SimpleNamespace(structured_output_key=source)
    request = SimpleNamespace(structured_output_request=structured, cache_salt=None)
    return request, grammar, Vocabulary(grammar)


DOUBLING = "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40 ::= "a"'


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('root ::= "ab " root', "ab ab a"),
        ('root ::= "a"{100000}', "a" * DEPTH),
        (f"root ::= r0\n{DOUBLING}", "a" * DEPTH),
        ('root ::= "{\\"x\\":" [0-9]', '{"x":'),
        ('root ::= "ab" "b"?', "ab"),
        ('root ::= [ab] "cd"', ""),
    ],
    ids=["endless", "repeated", "doubling", "a key", "may end", "a choice"],
)
def test_forced_text(tokenizer, source, text):
    request, grammar, vocab = request_with(tokenizer, source)
    matcher = grammar.matcher
    before = matcher._debug_print_internal_state()
    tokens = forced.ForcedTexts(tiny.VOCAB, DEPTH).of(request, grammar, vocab, math.inf)
    assert tokens == tokenizer.encode(text, add_special_tokens=False)
    assert matcher._debug_print_internal_state() == before


def test_a_state_is_searched_once_wherever_it_occurs_and_few_are_kept(tokenizer, monkeypatch):
    texts, source = forced.ForcedTexts(tiny.VOCAB, DEPTH), 'root ::= [0-9]* "=abcdef" [0-9]'
    for read in "1=", "12345=":
        assert tokenizer.decode(texts.of(*request_with(tokenizer, source, read), 1)) == "abcdef"
    assert len(texts.known) == 1
    monkeypatch.setattr(forced, "KEPT_STATES", 2)
    for read in "=a", "=ab", "=abc":
        texts.of(*request_with(tokenizer, source, read), 1)
        assert len(texts.known) <= 2


def test_a_rule_goes_on_into_its_own_caller(tokenizer):
    source = 'root ::= word "1" [ab] word "2" [ab]\nword ::= "(" word ")" | "xyz"'
    texts = forced.ForcedTexts(tiny.VOCAB, DEPTH)
    for read, rest in ("x", "yz1"), ("xyz1ax", "yz2"), ("(x", "yz)1"):
        assert tokenizer.decode(texts.of(*request_with(tokenizer, source, read), 1)) == rest
