"""What an engine gets, and why. `check`, the start-up summary and the runner all read this.

Each part of an engine has a module here with two functions, both of which return a `Support`:
`expected` reads only the config and the card, and `loaded` reads the built model.
"""

from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_dflash.model_executor import sizes
from vllm_dflash.model_executor.capabilities import attention, engine, model, recurrent, speculator
from vllm_dflash.model_executor.capabilities.support import Support, combined, first_reason
from vllm_dflash.settings import Settings
from vllm_dflash.spec_decode.nodes import STEPWISE_BEAM

PARTS = speculator, engine, recurrent, attention, model  # the first reason found is reported
# Past these, rows cost too much for a tree's unlikely drafts to pay. An explicit `tree` gets more.
TREE_REQUESTS = 32
TREE_TOKENS = 512


@dataclass(frozen=True)
class Trees:
    nodes: int  # per request
    requests: int  # the largest batch that can take trees
    tokens: int  # the largest step that can


@dataclass(frozen=True)
class Capabilities:
    fallback: str | None  # why every step takes the fallback; None with a captured step
    portable: bool  # only our kernel attends in the captured step
    token_sizes: tuple[int, ...]  # of the captured step's graphs; empty if there is none
    delegation: str | None  # why vLLM's own speculator drafts, if it does
    depth: int  # the deepest draft of the drafter or, with none, of the target's successors
    hinted: bool  # successors help the drafter
    copy_len: int  # the longest copy; 0 with no copying
    trees: Trees | None
    no_trees: str | None  # why there are none

    def rows(self) -> dict[str, str]:
        """As `check` and the summary print them."""
        step = f"the fallback, because of {self.fallback}"
        if not self.fallback:
            path = " on the portable path" if self.portable else ""
            step = f"captured{path}, up to {self.token_sizes[-1]} tokens"
        trees = f"off, because of {self.no_trees}"
        if self.trees:
            batch = f"up to {self.trees.requests} requests at once"
            trees = f"up to {self.trees.nodes} drafts, for {batch}"
        return {
            "depth": f"up to {self.depth} tokens ahead" if self.depth else "0",
            "trees": trees,
            "copying": f"up to {self.copy_len} tokens ahead" if self.copy_len else "off",
            "step": step,
        }


def expected(config: VllmConfig, settings: Settings) -> Capabilities:
    """Before any weights load."""
    return _describe(config, settings, combined(part.expected(config, settings) for part in PARTS))


def loaded(runner: GPUModelRunner, settings: Settings) -> Capabilities:
    """Once the runner has its model and its attention groups. This has the last word."""
    support = combined(part.loaded(runner, settings) for part in PARTS)
    return _describe(runner.vllm_config, settings, support)


def _describe(config: VllmConfig, settings: Settings, support: Support) -> Capabilities:
    captured = support.fallback is None
    options = settings.options
    depth = settings.depth or (settings.successors if captured else 0)  # they learn in our step
    trees = _largest_trees(config, settings)
    unasked = f'"policy": "{options.policy}" in speculator_options'
    no_trees = first_reason(
        {
            "the fallback": not captured,
            f"vLLM's own speculator ({settings.delegation})": settings.delegated,
            "copying alone, which gives one branch": not depth,
            '"tree": 0 in speculator_options': options.tree == 0,
            unasked: not settings.tree,
            support.no_trees or "": support.no_trees,
            "the sizes of the graphs (--compilation-config, --max-num-batched-tokens)": (
                not (trees.requests and trees.tokens)
            ),
        }
    )
    return Capabilities(
        fallback=support.fallback,
        portable=support.portable,
        token_sizes=sizes.token_sizes(config) if captured else (),
        delegation=settings.delegation,
        depth=depth,
        hinted=settings.hinted and captured,
        copy_len=settings.max_draft_len if settings.copy else 0,
        trees=None if no_trees else trees,
        no_trees=no_trees,
    )


def _largest_trees(config: VllmConfig, settings: Settings) -> Trees:
    scale = 1 if settings.options.tree == "auto" else 4
    draft_rows = 1 if settings.block else STEPWISE_BEAM  # per request, in one pass of the drafter
    room = config.scheduler_config.max_num_batched_tokens // draft_rows
    most_requests = min(TREE_REQUESTS * scale, room)
    return Trees(
        nodes=settings.tree,
        requests=max((n for n in sizes.request_sizes(config) if n <= most_requests), default=0),
        tokens=max((n for n in sizes.token_sizes(config) if n <= TREE_TOKENS * scale), default=0),
    )
