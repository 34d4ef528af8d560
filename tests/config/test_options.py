import json
import pickle
import random

import pytest

from vllm_dflash.options import MAX_EMA_BYTES, Options, parse_options

SLOTS = {"1": {"candidate_steps": [1, 3]}}


def test_defaults():
    assert parse_options(None) == parse_options({}) == Options()


def test_every_key_is_kept_and_widths_are_sorted():
    given = dict(policy="fixed", widths=[8, 1, 8], draft_window=None, tree=63, copy=True)
    options = parse_options(given)
    assert options == Options(**given | dict(widths=(1, 8)))
    assert pickle.loads(pickle.dumps(options)) == options


@pytest.mark.parametrize(
    "given, message",
    [
        ({"polcy": "auto"}, "no key 'polcy'. Its keys are policy, widths, ema"),
        ({"policy": "best"}, 'policy must be "auto", "ema" or "fixed"; got \'best\''),
        ({"widths": [0, 4]}, "widths must be .* from 1"),
        ({"widths": [33]}, "widths must be .*at most 32"),
        ({"widths": []}, "widths must be a non-empty list"),
        ({"widths": 4}, "widths must be a non-empty list"),
        ({"widths": [True]}, "widths must be"),
        ({"tree": 64}, "tree must be .* to 63; got 64"),
        ({"tree": True}, "tree must be"),
        ({"copy": "yes"}, 'copy must be "auto", true or false'),
        ({"draft_window": 0}, "draft_window must be .* from 1 up, or null"),
        ({"policy": "ema", "ema": [1]}, "ema must be an object"),
        ({"policy": "ema", "tree": 7}, 'tree must be 0 or "auto" under policy "ema"'),
        ({"widths": ["1", "x"]}, r"widths must be .*got \['1', 'x'\]"),
        ({"draft_window": 8, "draft-window": 9}, "'draft_window' twice"),
        ({"ema": SLOTS}, 'Add "policy": "ema"'),
    ],
)
def test_bad_values_name_the_key_and_what_is_allowed(given, message):
    with pytest.raises(ValueError, match=message):
        parse_options(given)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("widths+ 1,2,4", dict(widths=(1, 2, 4))),
        ("widths 4,1", dict(widths=(1, 4))),
        ("draft-window 64 copy False tree 7", dict(draft_window=64, copy=False, tree=7)),
        ("draft_window None", dict(draft_window=None)),
        ("policy ema ema.alpha .5", dict(policy="ema", ema={"alpha": 0.5})),
        ("policy ema ema.1.candidate-steps+ 1,3", dict(policy="ema", ema=SLOTS)),
    ],
)
def test_options_as_vllms_command_line_passes_them(flags, expected):
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    parser.add_argument("-sc", type=json.loads)
    words = flags.split()
    words[::2] = [f"-sc.speculator_options.{key}" for key in words[::2]]
    assert parse_options(parser.parse_args(words).sc["speculator_options"]) == Options(**expected)


def test_any_value_is_accepted_or_refused_by_name():
    rng = random.Random(0)
    atoms = [None, True, 0, -1, 5, 10**30, 1.5, float("nan"), "", "auto", "\0", "x" * 10**5, {}]
    for _ in range(500):
        key = rng.choice(Options.__struct_fields__)
        value = rng.choice([rng.choice(atoms), rng.sample(atoms, 2)])
        try:
            assert isinstance(parse_options({"policy": "ema", key: value}), Options)
        except ValueError as error:
            assert f"speculator_options.{key}" in str(error) and len(str(error)) < 600


def test_an_ema_file_as_an_editor_saves_it_equals_the_object(tmp_path):
    text = "\n" + json.dumps(SLOTS, indent=2) + "\n\n"
    (tmp_path / "ema.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for ema in (str(tmp_path / "ema.json"), tmp_path / "ema.json", {1: SLOTS["1"]}):
        assert parse_options({"policy": "ema", "ema": ema}).ema == SLOTS


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "no such file"),
        (b'{\n"1": {},\n}', "is not JSON: .* at line [23]"),
        (b"[1]", "must hold a JSON object"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b" " * (MAX_EMA_BYTES + 1), "larger than the limit"),
        (b"[" * 100_000, "cannot be read"),
    ],
    ids=["absent", "comma", "list", "utf-16", "huge", "deep"],
)
def test_a_bad_ema_file_says_why(tmp_path, content, message):
    if content:
        (tmp_path / "ema.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"ema.json.*{message}"):
        parse_options({"policy": "ema", "ema": str(tmp_path / "ema.json")})
