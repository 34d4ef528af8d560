"""Depth, reach, tree and copy, from the options and the drafter."""

from vllm.logger import init_logger

from vllm_dflash.checkpoints import Drafter
from vllm_dflash.options import MAX_DEPTH, MAX_TREE, Options
from vllm_dflash.settings import Settings
from vllm_dflash.spec_decode.policy.ema_config import check_ema

logger = init_logger(f"vllm.{__name__}")  # vLLM prints only the loggers under its own name

EAGLE_DEPTH = 7
MTP_DEPTH = 3  # a lone MTP module is trained for one step, and fades faster than EAGLE
COPY_REACH = 15
HYBRID_COPY_REACH = 7  # each position costs a hybrid one more recurrent state per request


def choose_depth(options: Options, drafter: Drafter | None, asked: int | None) -> int:
    """The drafter's deepest draft, given the user's `num_speculative_tokens`."""
    if drafter is None:
        return 0
    if asked is not None:
        if drafter.block and drafter.drafts and asked > drafter.drafts:
            logger.warning(
                "num_speculative_tokens is %d, but the drafter was trained for %d drafts: a "
                "longer block may lower acceptance.",
                asked,
                drafter.drafts,
            )
        return asked
    if drafter.drafts:
        return min(drafter.drafts, MAX_DEPTH)
    if options.policy == "ema" and not drafter.block:
        deepest = max(_check_ema(options, block=False, depth=None) or 0, 1)
        if deepest > MAX_DEPTH:
            raise ValueError(
                f"speculator_options.ema: candidate_steps may be at most {MAX_DEPTH}; "
                f"got {deepest}."
            )
        return deepest
    return MTP_DEPTH if drafter.family == "mtp" else EAGLE_DEPTH


def resolve(
    options: Options, drafter: Drafter | None, depth: int, *, asked: int | None, hybrid: bool
) -> Settings:
    automatic = options.policy == "auto"
    if drafter is None:
        if options.copy is False:
            raise ValueError(
                'speculator_options.copy must be "auto" or true for a target with no drafter, '
                'or nothing would propose tokens. Name a drafter in "model", or drop the key.'
            )
        if options.tree not in ("auto", 0):
            logger.info("speculator_options.tree is off: with no drafter there is one branch.")
        tree, copy = 0, True
        reach = asked or (HYBRID_COPY_REACH if hybrid else COPY_REACH)
    else:
        tree = MAX_TREE * automatic if options.tree == "auto" else options.tree
        copy = automatic if options.copy == "auto" else options.copy
        reach = max(depth, COPY_REACH) if copy and asked is None and not hybrid else depth

    drafts = depth or reach
    if options.widths and options.widths[-1] > drafts + 1:
        raise ValueError(
            f"speculator_options.widths must lie between 1 and {drafts + 1} ({drafts} drafts plus "
            f"the last sampled token); got {list(options.widths)}."
        )
    settings = Settings(options, drafter, depth, reach, tree, copy, delegated=False)
    if options.policy == "ema":
        _check_ema(options, block=settings.block, depth=drafts)
    return settings


def _check_ema(options: Options, *, block: bool, depth: int | None) -> int | None:
    assert not isinstance(options.ema, str)
    return check_ema(options.ema, block=block, depth=depth, widths=options.widths)
