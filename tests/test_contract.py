"""What we import, call, read and override in vLLM is still there, with the signature we expect.

mypy does not follow imports into vLLM. This reads both sources instead, so it needs no engine and
also covers code that only a GPU runs. `tests/contract/hints.py` has what it cannot work out.
"""

import ast

import pytest

from tests.contract.audit import Audit
from tests.contract.hints import GPU, HINTS

pytestmark = pytest.mark.oldest_vllm

# Changes that a release might make: the module, its old and new text, and what we must be told.
CHANGES = {
    "an imported name goes": (
        f"{GPU}.sample.min_p",
        ("def apply_min_p(", "def min_p_filter("),
        "min_p has no apply_min_p",
    ),
    "a function needs another argument": (
        f"{GPU}.sample.gumbel",
        ("def gumbel_sample(", "def gumbel_sample(generator,"),
        "gumbel_sample: missing a required argument",
    ),
    "two parameters change places": (
        "vllm.v1.sample.ops.topk_topp_sampler",
        ("def apply_top_k_top_p(", "def apply_top_k_top_p(k, logits, p, **more): ...\ndef old("),
        "apply_top_k_top_p: logits is passed as k",
    ),
    "a method that we override is renamed": (
        f"{GPU}.spec_decode.rejection_sampler",
        ("def _verify(", "def _check("),
        "MatchingSampler._verify replaces nothing",
    ),
    "a method that we override gains a parameter": (
        "vllm.v1.core.sched.scheduler",
        ("def add_request(self, request: Request", "def add_request(self, request: Request, n"),
        "add_request takes (request, n), and ours has no n",
    ),
    "a private method that we call is renamed": (
        "vllm.v1.structured_output",
        ("_get_constraint_bounds", "_bounds"),
        "StructuredOutputManager has no _get_constraint_bounds",
    ),
    "a private attribute that we patch is renamed": (
        f"{GPU}.model_runner",
        ("_draft_workspace_lane", "_lane"),
        "GPUModelRunner has no _draft_workspace_lane",
    ),
    "an attribute that we only set is renamed": (
        f"{GPU}.spec_decode.speculator",
        ("use_draft_logits", "keeps_logits"),
        "DrafterSpeculator.use_draft_logits replaces nothing",
    ),
    "a method that we wrap is renamed": (
        "vllm.v1.engine.core",
        ("step_with_batch_queue", "step_queued"),
        "EngineCore has no step_with_batch_queue",
    ),
    "a field behind a hint is renamed": (
        "vllm.lora.ops.triton_ops.lora_kernel_metadata",
        ("no_lora_flag_cpu", "idle"),
        "LoRAKernelMeta has no no_lora_flag_cpu",
    ),
    "a hook that vLLM finds by name is renamed": (
        f"{GPU}.model_states",
        ("get_model_state_cls", "state_class"),
        "does not mention get_model_state_cls",
    ),
}


@pytest.fixture(scope="module")
def audit():
    return Audit()


@pytest.fixture(scope="module")
def problems_after_changes():
    return Audit({module: edit for module, edit, _ in CHANGES.values()}).problems


def test_vllm_has_all_that_we_rely_on(audit):
    assert not audit.problems, "\n".join(dict.fromkeys(audit.problems))


@pytest.mark.parametrize(
    "kind, least", [("imports", 100), ("calls", 140), ("members", 400), ("overrides", 60)]
)
def test_the_audit_reaches_most_of_the_source(audit, kind, least):
    """It passes over an expression whose class it cannot tell, so it could go blind unnoticed."""
    assert len(audit.checked[kind]) >= least


@pytest.mark.parametrize("module", HINTS)
def test_hints_name_expressions_that_exist(audit, module):
    nodes = ast.walk(audit.sources.module(f"vllm_dflash.{module}").node)
    kinds = ast.Name, ast.Attribute, ast.Subscript, ast.Call
    assert not HINTS[module].keys() - {ast.unparse(n) for n in nodes if isinstance(n, kinds)}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_vllm_is_noticed(problems_after_changes, change):
    *_, report = CHANGES[change]
    assert any(report in problem for problem in problems_after_changes), problems_after_changes
