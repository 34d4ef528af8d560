"""Whatever is skipped or shared, each node gets the mask that plain decoding would make there."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support import tiny
from vllm_dflash.model_executor.messages import DraftTree
from vllm_dflash.model_executor.scheduler.grammars import cursor, jobs, masks, states
from vllm_dflash.model_executor.scheduler.grammars.fallback import ready_to_roll_back
from vllm_dflash.model_executor.scheduler.grammars.lines import Lines
from vllm_dflash.model_executor.scheduler.grammars.tree_walks import paths_of

TEXT = {"type": "string"}


def fields(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def call(schema):
    tag = {"type": "tag", "begin": "<f>", "end": "</f>"}
    content = {"type": "json_schema", "json_schema": schema}
    return {"type": "structural_tag", "format": tag | {"content": content}}


NESTED = fields(a=TEXT, b={"type": "array", "items": TEXT}, c=fields(a=TEXT))
OPEN = fields(ab={"type": "boolean"}) | {"additionalProperties": TEXT}
WORD_OR_TEXT = [fields(a={"const": "aab"}, b={"type": "null"}), fields(a=TEXT, c=TEXT)]
LIMITED = fields(a=TEXT | {"maxLength": 9}, b=TEXT | {"pattern": "^a.*b$"})
OPTIONAL = fields(a={"enum": ["ab", "a~"]}, b={"anyOf": [{"$ref": "#/$defs/T"}, {"type": "null"}]})
BOTH = "xgrammar", "guidance"
# Each one's kind, its source, and the back ends whose parsers are spared its strings.
GRAMMARS = {
    "nested": ("JSON", NESTED, BOTH),
    "any object": ("JSON_OBJECT", {}, BOTH),
    "other keys": ("JSON", OPEN, BOTH),
    "optional": ("JSON", OPTIONAL | {"$defs": {"T": TEXT}}, BOTH),
    "a word or any text": ("JSON", {"anyOf": WORD_OR_TEXT}, ["xgrammar"]),
    "limited": ("JSON", LIMITED, []),
    "tool call": ("STRUCTURAL_TAG", call(NESTED), ["xgrammar"]),
}
SEEDS = 10
WORDS = ['{"', '":', '":"', '",', '","', '"}', '"]', '"}}', 'a"', 'b",', "aa", "ab", "\\n", '\\"']


@pytest.fixture(scope="module")
def tokenizer():
    """Every byte, and tokens that cross the ends of strings and of characters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *WORDS, "Ã©", "aÃ", '©"']
    model = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=model, eos_token="</s>")


def start(tokenizer, backend, kind, source):
    """Our `Grammars`, and a function that gives a request and plain decoding's grammar."""
    from vllm.v1.structured_output import backend_guidance, backend_xgrammar
    from vllm.v1.structured_output.backend_types import StructuredOutputOptions

    config = mock.Mock(num_speculative_tokens=7, max_concurrent_batches=2, speculative_config=None)
    config.model_config.get_vocab_size.return_value = size = len(tokenizer)
    config.structured_outputs_config.disable_any_whitespace = True
    config.structured_outputs_config.disable_additional_properties = False
    kinds = dict(
        xgrammar=backend_xgrammar.XgrammarBackend, guidance=backend_guidance.GuidanceBackend
    )
    compiler = kinds[backend](config, tokenizer, size)
    key = StructuredOutputOptions[kind], source if isinstance(source, str) else json.dumps(source)
    manager = mock.Mock()
    manager._get_constraint_bounds.return_value.constraint_start = 0
    grammars = masks.Grammars(manager, config, timed=False)

    def new_request(cache_salt=None, stops=None, read=0):
        grammar, plain = (compiler.compile_grammar(*key, stops) for _ in range(2))
        request = SimpleNamespace(
            request_id="id",
            structured_output_request=SimpleNamespace(grammar=grammar, structured_output_key=key),
            cache_salt=cache_salt,
            num_output_tokens=read,
        )
        grammars.track(request)
        return request, Plain(plain)

    return grammars, new_request


class Plain:
    """Reads every token, from the start, and never rolls back."""

    def __init__(self, unused):
        self.unused, self.vocab_size, self.output = unused, unused.vocab_size, []

    def after(self, drafts):
        if hasattr(self.unused, "matcher"):
            grammar = replace(self.unused, matcher=self.unused.matcher.fork())
        else:
            grammar = replace(self.unused, ll_matcher=self.unused.ll_matcher.deep_copy())
        assert grammar.accept_tokens("id", self.output + drafts)
        return grammar

    def mask_after(self, drafts):
        bits = torch.zeros(1, -(-self.vocab_size // 32), dtype=torch.int32)
        self.after(drafts).fill_bitmask(bits, 0)
        return bits[0].numpy()


def grow(plain, rng, favourites):
    """A tree of mostly allowed tokens, and each node's mask; None where it is ruled out."""
    tree, wanted = DraftTree([0], [0]), [plain.mask_after([])]
    for _ in range(rng.choice([0, 5, 14])):
        parent = rng.randrange(len(wanted))
        above, token, mask = wanted[parent], rng.randrange(1, plain.vocab_size), None
        if above is not None:
            allowed = tokens_in(above, plain.vocab_size)
            token = draw(allowed, rng, favourites) if rng.random() < 0.85 else token
            if token in allowed and token != 0:
                path = [*(tree.tokens[node] for node in paths_of(tree)[parent]), token]
                mask = plain.mask_after(path)
        tree.tokens.append(token)
        tree.parents.append(parent)
        wanted.append(mask)
    return tree, wanted


def tokens_in(mask, size):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[:size]).tolist()


def draw(allowed, rng, favourites):
    liked = [token for token in allowed if token in favourites]
    return rng.choice(liked if liked and rng.random() < 0.6 else allowed)


@pytest.mark.parametrize("backend", ["xgrammar", "guidance"])
@pytest.mark.parametrize("name", GRAMMARS)
def test_masks_are_plain_decodings(tokenizer, backend, name, monkeypatch):
    kind, source, skipping = GRAMMARS[name]
    if backend == "guidance" and kind == "STRUCTURAL_TAG":
        kind, source = "GRAMMAR", f'start: "<f>" call "</f>"\ncall: %json {json.dumps(NESTED)}'
    favourites = {*range(257, len(tokenizer)), *tokenizer.encode('ab,"')}
    grammars, new_request = start(tokenizer, backend, kind, source)
    skipped = ended = 0
    for seed in range(SEEDS):  # each request meets what those before it have left
        rng = random.Random(seed)
        request, plain = new_request()
        ours = request.structured_output_request.grammar
        monkeypatch.setattr(masks, "mask_threads", lambda cores=1 + seed % 2 * 3: cores)
        monkeypatch.setattr(jobs, "ALONE", seed // 2 % 2)
        monkeypatch.setattr(cursor, "NEW_STATES", 64 if seed % 3 else 4)
        monkeypatch.setattr(states, "SETTLED", 1 if seed % 4 == 3 else 10**6)
        for _ in range(60):
            tree, wanted = grow(plain, rng, favourites)
            forced = grammars.forced_text(request)
            assert plain.after([]).validate_tokens(forced) == forced
            made = grammars.masks([request], {"id": tree}, 64)
            skipped += ours.state.in_string
            for node, (line, want) in enumerate(zip(made.lines[0], wanted, strict=True)):
                if want is None:
                    if wanted[tree.parents[node]] is not None:
                        assert line < 0 or not made.grammar_bitmask[line].any()
                elif line >= 0 or node == 0 or states.SETTLED > 1:
                    assert line >= 0 and (made.grammar_bitmask[line] == want).all()
            leaf = rng.choice([node for node, want in enumerate(wanted) if want is not None])
            output = [tree.tokens[node] for node in paths_of(tree)[leaf]]
            output.append(draw(tokens_in(wanted[leaf], plain.vocab_size), rng, favourites))
            if rng.random() < 0.1:  # as a step on the fallback does
                with ready_to_roll_back([request]):
                    own = request.structured_output_request.grammar
                    assert own.accept_tokens("id", output)
                    own.rollback(len(output))
            assert ours.accept_tokens("id", output)
            plain.output += output
            assert ours.is_terminated() == plain.after([]).is_terminated()
            if ours.is_terminated():
                ended += 1
                break
    grammars.shutdown()
    assert ended
    assert bool(skipped) == (backend in skipping)


def answer(grammars, request, tokens):
    """Drafted four tokens at a time. Returns each token's mask."""
    found = []
    for first in range(0, len(tokens), 4):
        taken = tokens[first : first + 4]
        grammars.forced_text(request)
        tree = DraftTree([0, *taken[:-1]], [0, *range(len(taken) - 1)])
        made = grammars.masks([request], {"id": tree}, 64)
        found += [made.grammar_bitmask[line].tolist() for line in made.lines[0] if line >= 0]
        assert request.structured_output_request.grammar.accept_tokens("id", taken)
    return found


def nested(tokenizer, a, b):
    text = json.dumps({"a": a, "b": [b, a], "c": {"a": b}}, separators=(",", ":"))
    return [*tokenizer.encode(text), tokenizer.eos_token_id]


@pytest.mark.parametrize("backend", ["xgrammar", "guidance"])
def test_answers_that_differ_only_inside_strings_need_no_parser(tokenizer, backend):
    grammars, new_request = start(tokenizer, backend, "JSON", NESTED)
    for length in range(1, 17):
        answer(grammars, new_request()[0], nested(tokenizer, "x" * length, "y\n" * (length // 4)))
    request, plain = new_request()
    ours = request.structured_output_request.grammar
    tokens = nested(tokenizer, "some other text", "on\ntwo lines")
    with mock.patch.object(ours, "_parser", None):
        found = answer(grammars, request, tokens)
    assert found == [plain.mask_after(tokens[:i]).tolist() for i in range(len(tokens))]
    assert ours.is_terminated()


def test_xgrammar_needs_no_parser_for_known_text_in_other_tokens(tokenizer):
    grammars, new_request = start(tokenizer, "xgrammar", "JSON", fields(aa=TEXT, ab=TEXT))
    for length in range(1, 9):
        text = json.dumps({"aa": "x" * length, "ab": ""}, separators=(",", ":"))
        answer(grammars, new_request()[0], tokenizer.encode(text))
    request, plain = new_request()
    pieces = ['{"', "aa", '":"', "\\n", 'b",', '"', "ab", '":', '"', 'a"', "}"]
    tokens = tokenizer.convert_tokens_to_ids(pieces)
    with mock.patch.object(request.structured_output_request.grammar, "_parser", None):
        found = answer(grammars, request, tokens)
    assert found == [plain.mask_after(tokens[:i]).tolist() for i in range(len(tokens))]


@pytest.mark.parametrize("differs", [dict(cache_salt="salt"), dict(stops={0, 5}), dict(read=1)])
def test_states_are_not_shared_with_another_tenant_or_a_parser_that_differs(tokenizer, differs):
    _, new_request = start(tokenizer, "xgrammar", "JSON", NESTED)
    requests = [new_request(**each)[0] for each in ({}, {}, differs)]
    first, same, other = (each.structured_output_request.grammar.state for each in requests)
    assert first is same and first is not other


def reachable(state):
    found, waiting = set(), [state]
    while waiting:
        if (state := waiting.pop()) not in found:
            found.add(state)
            waiting += [*state.by_token.values(), *state.by_text.values()]
    return found


@pytest.mark.parametrize("backend", ["xgrammar", "guidance"])
@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (fields(a={"type": "integer"}), '{"a":4096}'),
        (fields(a=TEXT | {"maxLength": 20}), '{"a":"Zoë"}'),
        (fields(a=TEXT), '{"a":"Zoë Q 4096"}'),
        ({"type": "object"}, '{"Zoë":"Q"}'),
    ],
)
def test_no_shared_state_tells_of_an_answers_own_words(tokenizer, backend, schema, text):
    grammars, new_request = start(tokenizer, backend, "JSON", schema)
    for _ in range(3):
        answer(grammars, new_request()[0], tokenizer.encode(text))
    shared = reachable(new_request()[0].structured_output_request.grammar.state)
    known = {token for state in shared for token in state.by_token}
    assert known and known.isdisjoint(tokenizer.encode("ZëQ4096"))
    assert not any(b"Z" in text for state in shared for text in state.by_text)


def test_a_choice_that_nobody_has_made_can_still_be_drafted(tokenizer):
    grammars, new_request = start(tokenizer, "xgrammar", "JSON", fields(a={"enum": ["yes", "no"]}))
    for _ in range(3 * states.SETTLED):
        answer(grammars, new_request()[0], tokenizer.encode('{"a":"yes"}'))
    tokens = tokenizer.encode('{"a":"no"}')
    assert len(answer(grammars, new_request()[0], tokens)) == len(tokens)


@pytest.mark.parametrize("limit", ["KEPT_STATES", "KEPT_MASKS", "KEPT_GRAMMARS"])
def test_masks_stay_right_when_the_states_are_forgotten(tokenizer, monkeypatch, limit):
    monkeypatch.setattr(states, limit, 1)
    grammars, new_request = start(tokenizer, "xgrammar", "JSON", NESTED)
    tokens = nested(tokenizer, "one", "two")
    starts = set()
    for _ in range(3):
        request, plain = new_request()
        starts.add(request.structured_output_request.grammar.state)
        wanted = [plain.mask_after(tokens[:i]).tolist() for i in range(len(tokens))]
        assert answer(grammars, request, tokens) == wanted
    assert len(starts) == 3


@pytest.mark.parametrize("backend", ["xgrammar", "guidance"])
def test_a_token_that_the_grammar_forbids_is_refused_in_a_known_state(tokenizer, backend):
    grammars, new_request = start(tokenizer, backend, "JSON", NESTED)
    answer(grammars, new_request()[0], nested(tokenizer, "one", "two"))
    for text in '{"b', '{"a":"one\n':
        grammar = new_request()[0].structured_output_request.grammar
        assert not grammar.accept_tokens("id", tokenizer.encode(text))


def test_a_slow_grammar_gets_only_its_roots_mask_and_no_forced_text(tokenizer):
    grammars, new_request = start(tokenizer, "guidance", "REGEX", "a{500}")
    request, plain = new_request()
    assert grammars.forced_text(request)
    grammars.jobs.time_limit = 0
    tree = DraftTree([0, *grammars.forced_text(request)[:2]], [0, 0, 1])
    made = grammars.masks([request], {"id": tree}, 64)
    assert (
        made.lines.tolist() == [[0, -1, -1]]
        and (made.grammar_bitmask == plain.mask_after([])).all()
    )
    assert grammars.forced_text(request) == []


def test_no_step_in_flight_has_its_masks_overwritten():
    lines, sent = Lines(tiny.VOCAB, steps_in_flight=3), []
    for step in range(7):
        lines.start(1)
        sent.append(lines.bits[lines.add(bytes([step]) * 16)])
        recent = [int(mask.view(np.uint8)[0]) for mask in sent[-3:]]
        assert recent == list(range(step + 1))[-3:]
