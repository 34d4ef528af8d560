import argparse
import contextlib
import io

import pytest

from tests.config import configs, layouts
from tests.support import shared_engine, tiny
from vllm_dflash import check


def command(*arguments):
    layouts.inspect_models_in_process()
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = check.run(parser.parse_args([str(tiny.locate(name)) for name in arguments]))
    return status, " ".join(output.getvalue().split())


process = shared_engine(lambda: command)


@process
def test_a_fitting_pair_is_described(command, tmp_path):
    status, output = command("lfm2", layouts.write(tmp_path, "dspark", "liquid"))
    assert status == 0
    for fact in ("family dspark", "4 positions, 4 drafts", "layers 0, 2", "rank 8", "pair fits"):
        assert fact in output


@process
def test_a_target_alone_says_what_it_would_get(command):
    status, output = command("qwen3")
    assert status == 0 and "text is copied" in output


@process
def test_a_misfit_fails_with_every_reason(command):
    other = tiny.drafter(hidden_size=32, vocab_size=64, target_layer_ids=[0, 9])
    status, output = command("qwen3", other)
    assert status == 1 and "pair fits" not in output
    assert all(reason in output for reason in ("hidden size", "vocabulary", "layer ids"))


@process
@pytest.mark.parametrize(
    "arguments, reason",
    [
        (["qwen3", "llama"], "draft_model"),
        (["./absent", "dspark"], "Cannot read the target './absent': there is no such folder"),
    ],
)
def test_bad_arguments_fail_with_the_reason(command, arguments, reason):
    status, output = command(*arguments)
    assert status == 1 and reason in output


@process
def test_a_target_that_has_no_taps_fails(command, tmp_path):
    config = dict(architectures=["OPTForCausalLM"], model_type="opt")
    status, output = command(layouts.save(tmp_path, tiny.TARGET | config), "dflash")
    assert status == 1 and "OPTForCausalLM cannot hand hidden states" in output


@process
def test_names_cannot_drive_the_terminal(command, tmp_path):
    config = tiny.TARGET | dict(architectures=["\x1b[2J"])
    status, output = command("qwen3", layouts.save(tmp_path, config))
    assert status == 1 and "\x1b" not in output and r"\x1b[2J" in output


@process
@pytest.mark.parametrize(
    "kind, architecture, served",
    [
        ("dflash", "Qwen3DFlashDraftModel", True),
        ("dflash", "Qwen3DFlash2DraftModel", True),
        ("dflash", "DominoDraftModel", False),
        ("eagle3", "PEagleDraftModel", False),
        ("eagle3", "EagleQwen2ForCausalLM", False),
    ],
)
def test_the_verdict_is_servings(command, kind, architecture, served):
    drafter = tiny.drafter(kind, architectures=[architecture])
    status, output = command("qwen3", drafter)
    assert (status == 0, "the pair fits" in output) == (served, served)
    with contextlib.nullcontext() if served else pytest.raises(ValueError, match="Cannot use"):
        configs.build("qwen3", drafter)


@process
@pytest.mark.parametrize(
    "kind, name", [("dflash", "z-lab"), ("eagle3", "root ids"), ("eagle3", "specforge, pickled")]
)
def test_a_drafter_alone_is_no_target(command, tmp_path, kind, name):
    drafter = layouts.write(tmp_path, kind, name)
    status, output = command(drafter)
    assert status == 1 and "is a drafter" in output and "ready to serve" not in output
    with pytest.raises(ValueError, match="is a drafter"):
        configs.build(drafter)


@process
def test_a_shipped_drafter_that_serving_skips_is_reported(command, tmp_path):
    unknown = tiny.drafter("dflash", architectures=["DominoDraftModel"])
    status, output = command(configs.shipping(tmp_path, dflash=unknown))
    assert status == 1 and "text is copied" in output and "would start, but skip" in output
