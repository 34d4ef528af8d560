"""The config class registered for our method. It finds the drafter and hands over to its family."""

import copy
from typing import Any

from vllm.config import SpeculativeConfig
from vllm.logger import init_logger
from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    SpeculatorConfig,
    get_method_config_class,
    get_speculator_config_class,
)

from vllm_dflash.model_executor import patches
from vllm_dflash.model_executor.config import engine, refusals
from vllm_dflash.model_executor.config.choice import Choice, Chooser
from vllm_dflash.model_executor.config.resolve import choose_depth, resolve
from vllm_dflash.model_executor.config.speculator import DRAFTER_SPECULATOR, amended, normalising
from vllm_dflash.options import METHOD, parse_options
from vllm_dflash.settings import ATTRIBUTE

logger = init_logger(f"vllm.{__name__}")

_FAMILY_OPTIONS = frozenset(
    {
        "dspark_draft_topk",
        "draft_lm_head_quantization",
        "index_share_for_mtp_iteration",
        "xpress_topc",
    }
)
_STOCK = "dflash_stock_config"  # on the `SpeculativeConfig`: vLLM's config class for the drafter


class MethodConfig(SpeculatorConfig):
    speculator_class = DRAFTER_SPECULATOR
    supported_options = _FAMILY_OPTIONS | {"speculator_options"}

    def __new__(cls, spec: SpeculativeConfig) -> Any:
        # vLLM keeps one class for each custom method, but the family varies with the drafter.
        return amended(getattr(spec, _STOCK))(spec)

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        options = parse_options(spec.speculator_options)
        refusals.refuse_speculative(spec)
        target, asked = spec.target_model_config, spec.num_speculative_tokens
        cache_dir = spec.draft_load_config.download_dir if spec.draft_load_config else None
        chooser = Chooser(target.model, target.hf_config, target.revision, spec.revision, cache_dir)
        choice = chooser.choose(spec.model)
        _announce(choice)

        depth = choose_depth(options, choice.drafter, asked)
        hybrid = target.is_hybrid or target.is_attention_free
        settings = resolve(options, choice.drafter, depth, asked=asked, hybrid=hybrid)
        spec.num_speculative_tokens = depth  # what vLLM checks the drafter against
        stock = _configure_family(spec, choice)
        setattr(spec, _STOCK, stock)
        setattr(spec, ATTRIBUTE, settings)
        spec.num_speculative_tokens = settings.reach
        if reason := refusals.reason_to_delegate(spec, choice.drafter, stock):
            engine.delegate(spec, reason)
        patches.finish_engine_configs_with(engine.finish)

    @classmethod
    def apply_options(cls, spec: SpeculativeConfig) -> None:
        stock = getattr(spec, _STOCK)
        drafter = getattr(spec, ATTRIBUTE).drafter
        if drafter and drafter.markov_head in ("gated", "rnn"):
            spec.dspark_draft_topk = None  # vLLM allows it by class name; we always shortlist
        for option in sorted(_FAMILY_OPTIONS - stock.supported_options):
            if getattr(spec, option) is not None:
                proposer = f"a {drafter.family} drafter" if drafter else "a target with no drafter"
                raise ValueError(f"{option} does not apply to {proposer}. Drop the key.")
        stock.apply_options(spec)


def _announce(choice: Choice) -> None:
    if choice.warning:
        logger.warning("%s: %s", METHOD, choice.warning)
    if choice.drafter is None:
        logger.info("%s: copying from each request's text; no drafter (%s).", METHOD, choice.origin)
    else:
        where = f" {choice.model!r}" if choice.model else ""
        logger.info("%s: %s drafter%s (%s).", METHOD, choice.drafter.family, where, choice.origin)


def _configure_family(spec: SpeculativeConfig, choice: Choice) -> type[SpeculatorConfig]:
    """Has vLLM set the drafter up as under its own method; returns the config class it chose."""
    if choice.drafter is None:
        spec.method = "ngram"
        SpeculatorConfig.configure(spec)
        return SpeculatorConfig
    target = spec.target_model_config
    spec.method, spec.custom_method = choice.drafter.family, None
    if choice.published:  # the drafter's config inherits this flag from the target's
        spec.target_model_config = copy.copy(target)
        spec.target_model_config.trust_remote_code = False
    family = get_method_config_class(spec)
    spec.model = choice.model or family.default_model(spec)
    if choice.model is None:
        spec.revision = spec.revision or target.revision
    normalising(family, choice.drafter.overrides).configure(spec)
    stock = get_speculator_config_class(spec)
    spec.target_model_config, spec.custom_method = target, METHOD
    return stock
