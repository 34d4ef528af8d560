"""Finds and parses the installed packages' files."""

import ast
import functools
import importlib.util
from pathlib import Path

OURS, THEIRS = "vllm_dflash", "vllm"
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@functools.cache
def folder_of(package):
    return Path(importlib.util.find_spec(package).origin).parent


@functools.cache
def parse(path, old="", new=""):
    text = path.read_text(encoding="utf-8")
    assert old in text, f"{path} has no {old!r} to edit"
    return ast.parse(text.replace(old, new))


def statements(node):
    """Those inside `node`, without entering functions and classes."""
    for field in ("body", "orelse", "handlers", "finalbody"):
        for child in getattr(node, field, ()):
            yield child
            if not isinstance(child, (*FUNCTIONS, ast.ClassDef)):
                yield from statements(child)
