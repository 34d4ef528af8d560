"""Tells when a parser is inside a free string: a JSON string with no limit or pattern.

There, a token with no quote, backslash or control character leaves the parser as it was. So one
mask serves until the string ends, and nothing that follows depends on the string's text.
"""

import json
import re
from typing import Any, Protocol

import numpy as np
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_types import StructuredOutputKey, StructuredOutputOptions
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

_JSON = StructuredOutputOptions.JSON, StructuredOutputOptions.JSON_OBJECT

_RULE = re.compile(r"[\w.-]+ ::= ")  # with no attribute, such as a budget of tokens
_STRING_RULE = re.compile(
    r"(\S+) ::= "
    + re.escape(r'(("\"") | ([^\0-\x1f\"\\\r\n] ')
    + r"\1"
    + re.escape(r') | ("\\" ')
    + r"(\S+) \1\)\)( \(=.*)?"
)
_ESCAPE_RULE = r'(([\"\\/bfnrt]) | ("u" [A-Fa-f0-9] [A-Fa-f0-9] [A-Fa-f0-9] [A-Fa-f0-9]))'
_STEPS = re.compile(r"There are (\d+) steps")
_PARSE = re.compile(r"ParserState\(rule_id=(\d+),[^)]*rule_start_pos=(\d+), sub_element_id=0\)")

# A schema with only these keywords has no string but free ones and those that it spells out.
_NAMED_SCHEMAS = {"properties", "$defs", "definitions"}
_SCHEMAS = {"items", "additionalProperties"}
_OTHERS = {"type", "enum", "const", "required", "minItems", "maxItems", "minimum", "maximum"}
_OTHERS |= {"title", "description", "default", "examples", "$schema", "$comment"}
_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")
_RARE_CHARACTERS = "~^|`"  # JSON's own syntax has none of them


class FreeStrings(Protocol):
    """Of one grammar."""

    reads_ids: bool  # some of its rules tell apart tokens that spell the same text
    cuts_alike: bool  # outside strings too, a mask does not depend on how text was cut into tokens

    def is_inside(self, parser: Any) -> bool:
        """Whether it is between two characters of one, however the text so far is parsed."""

    def mask(self, parser: Any) -> bytes: ...


def free_strings(
    parser: XgrammarGrammar | GuidanceGrammar, source: StructuredOutputKey
) -> FreeStrings | None:
    """None if the grammar has none that we could be sure of."""
    kind, text = source
    if isinstance(parser, XgrammarGrammar):
        with_json = kind in (*_JSON, StructuredOutputOptions.STRUCTURAL_TAG)
        return _ByRules(parser) if with_json else None
    if kind not in _JSON or not _is_simple(schema := json.loads(text or "{}", parse_int=float)):
        return None
    spelled = json.dumps(schema)
    tokenize = parser.ll_tokenizer.greedy_tokenize
    for rare in (each for each in _RARE_CHARACTERS if each not in spelled):
        probe = [token for each in (rare, '"', ":") for token in tokenize(each)]
        if len(probe) == 3:  # a vocabulary may lack one of them
            return _ByProbe(probe)
    return None


class _ByRules:
    """xgrammar shows its rules, and which of them each live parse is in."""

    cuts_alike = True

    def __init__(self, parser: XgrammarGrammar) -> None:
        text = str(parser.ctx.grammar)
        rules = [line for line in text.split("\n") if line and not line.startswith((" ", ")"))]
        escapes = {rule.split()[0] for rule in rules if f" ::= {_ESCAPE_RULE}" in rule}
        strings = enumerate(map(_STRING_RULE.fullmatch, rules))
        found = (number for number, match in strings if match and match[2] in escapes)
        self.rules = frozenset(found if all(map(_RULE.match, rules)) else ())
        self.reads_ids = "Token" in text

    def is_inside(self, parser: XgrammarGrammar) -> bool:
        if not self.rules:
            return False
        state = parser.matcher._debug_print_internal_state()
        steps = _STEPS.match(state)
        parses = _PARSE.findall(state)
        if not steps or not 0 < len(parses) == state.count("ParserState"):
            return False
        now = int(steps[1]) - 1
        begun = all(int(rule) in self.rules and int(start) == now for rule, start in parses)
        return begun and not parser.matcher.is_completed()

    def mask(self, parser: XgrammarGrammar) -> bytes:
        bits = np.zeros((1, -(-parser.vocab_size // 32)), dtype=np.int32)
        parser.matcher.fill_next_token_bitmask(bits)
        return bits.tobytes()


class _ByProbe:
    """llguidance shows nothing, so it is offered a character that the schema never spells."""

    reads_ids = False
    cuts_alike = False  # it forces the tokens that the tokenizer would write after the last one

    def __init__(self, probe: list[int]) -> None:
        """The tokens of that character, of a quote and of a colon."""
        self.probe = probe

    def is_inside(self, parser: GuidanceGrammar) -> bool:
        # A key would take the colon too. Its text matters, since it may not repeat a declared one.
        matcher = parser.ll_matcher
        return not matcher.is_stopped() and matcher.validate_tokens(self.probe) == 2

    def mask(self, parser: GuidanceGrammar) -> bytes:
        return parser.ll_matcher.compute_bitmask()


def _is_simple(schema: Any) -> bool:
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), bool):
            continue
        if not isinstance(part, dict):
            return False
        for keyword, value in part.items():
            if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                waiting += value.values()
            elif keyword in _SCHEMAS:
                waiting.append(value)
            elif keyword == "anyOf" and _is_optional(value):
                waiting += value
            elif keyword == "$ref" and _REFERENCE.fullmatch(str(value)):
                continue
            elif keyword not in _OTHERS:
                return False
    return True


def _is_optional(branches: Any) -> bool:
    """Among other choices, a string's text could decide which of them goes on."""
    return isinstance(branches, list) and sum(each != {"type": "null"} for each in branches) <= 1
