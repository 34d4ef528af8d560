"""Which requests the captured step can serve. The others take vLLM's general step."""

from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.v1.request import Request

# Fields that the captured step honours, or that only the host reads. Any other field that is
# set, one that vLLM adds later included, sends the request down the general step.
_SERVED = {
    "n", "temperature", "top_p", "top_k", "min_p", "seed", "logprobs", "flat_logprobs",
    "watermarking", "stop", "stop_token_ids", "ignore_eos", "max_tokens", "detokenize",
    "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output",
    "output_kind", "stream_interval", "skip_clone", "output_text_buffer_length", "extra_args",
    "skip_reading_prefix_cache", "repetition_detection",
}  # fmt: skip
_PROMPT_ONLY = ("prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start")
_DEFAULTS = {
    name: getattr(SamplingParams(), name)
    for name in SamplingParams.__struct_fields__
    if name not in _SERVED and name not in _PROMPT_ONLY and not name.startswith("_")
}


def decoding_obstacle(request: Request, model: ModelConfig) -> str | None:
    """The feature that keeps this request off the captured step for good."""
    params = request.sampling_params
    if params is None:
        return "pooling"
    if params.logprobs is not None and model.logprobs_mode.startswith("processed"):
        return "processed logprobs"
    return next((name for name, value in _DEFAULTS.items() if getattr(params, name) != value), None)


def prompt_needs_vllm(request: Request) -> bool:
    """Whether the steps that read this request's prompt must be vLLM's."""
    params = request.sampling_params
    return (
        bool(request.mm_features)
        or request.prompt_embeds is not None
        or any(getattr(params, name, None) is not None for name in _PROMPT_ONLY)
    )
