"""The command line: dispatch, errors and the demo."""

import contextlib
import importlib.metadata
import io
import re
import subprocess
import sys

import pydantic
import pytest

from tests.support import drafter, forked, target
from vllm_dflash import cli, demo


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_imports_neither_torch_nor_vllm(command):
    script = (
        "import atexit, sys; from vllm_dflash.cli import main;"
        "atexit.register(lambda: print({'torch', 'vllm'} & set(sys.modules))); main()"
    )
    output = subprocess.check_output([sys.executable, "-c", script, command, "--help"], text=True)
    assert output.startswith(f"usage: vllm-dflash {command}") and output.endswith("set()\n")


@pytest.mark.parametrize("argv", [[], ["serve"], ["demo", "--max-tokens", "many"]])
def test_bad_usage_exits_with_2(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    assert "usage: vllm-dflash" in capsys.readouterr().err


def test_version_names_ours_and_vllms(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    ours, vllms = map(importlib.metadata.version, ("vllm-dflash", "vllm"))
    assert capsys.readouterr().out == f"vllm-dflash {ours} (vLLM {vllms})\n"


def test_bad_value_is_one_line(capsys):
    assert cli.main(["demo", "--max-tokens", "0"]) == 2
    assert capsys.readouterr().err == "vllm-dflash demo: --max-tokens must be at least 1, not 0\n"


def test_error_in_a_config_loses_its_wrapping(monkeypatch, capsys):
    @pydantic.dataclasses.dataclass
    class Config:
        def __post_init__(self):
            raise ValueError("no such\n  policy")

    monkeypatch.setattr(demo, "run", lambda args: Config())
    assert cli.main(["demo"]) == 2
    assert capsys.readouterr().err == "vllm-dflash demo: no such policy\n"


@forked
def test_demo_streams_answers_and_reports():
    models = [str(target("qwen3")), str(drafter("dspark"))]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert cli.main(["demo", *models, "--prompt=Hi", "--prompt=Bye", "--max-tokens=12"]) == 0
    output = printed.getvalue()
    assert "runs on the emulator" in output and "(dspark)" in output
    assert re.search(r"> Hi\n.+\n\n> Bye\n.+\n", output)
    assert re.search(r"Tokens per step: [\d.]+ \(\d+ of 24 tokens", output)
    assert re.search(r"Verify widths: +\d+ \(\d+×\)", output)
