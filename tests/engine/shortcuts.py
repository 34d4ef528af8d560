"""Torch in place of some of vLLM's own kernels, for the emulator."""

from collections import defaultdict

import torch


def hasten_sampler():
    """Interpreted, these take most of a step."""
    from vllm.v1.sample.ops import topk_topp_sampler as filters
    from vllm.v1.worker.gpu.sample import gumbel, logprob, sampler

    from vllm_dflash.emulator.graph import kernel
    from vllm_dflash.model_executor import sampling

    def narrow(logits, k, p, **unused):
        if k is not None:
            k = k.clamp_min(1)  # 0 in an empty batch
        kernel(filters.apply_top_k_top_p_pytorch)(logits, k, p)
        return logits

    def rank(out, logits, stride, tokens, *unused, **options):
        out.copy_((logits >= logits.gather(1, tokens.long()[:, None])).sum(1))

    @kernel
    def pick(out, logits, owners, temperature, seeds, positions, **options):
        """The noise is still vLLM's own; greedy rows need none."""
        out.copy_(logits.argmax(1))
        if (noisy := temperature[owners.long()] != 0).any():
            rows = logits[noisy], owners[noisy], temperature, seeds, positions[noisy]
            out[noisy] = gumbel.gumbel_sample(*rows, **options)

    def sample(logits, *args, **options):
        out = logits.new_empty(len(logits), dtype=torch.int64)
        pick(out, logits, *args, **options)
        return out

    sampler.gumbel_sample = sampling.gumbel_sample = sample
    filters.apply_top_k_top_p_triton = narrow
    logprob._ranks_kernel = defaultdict(lambda: rank)  # for any grid
    logprob.compute_token_logprobs = lambda x, ids: x.log_softmax(1).gather(1, ids.long())


def allow_lora():
    """Its kernels refuse float32. `adapters` has each token's, or -1."""
    from vllm.lora.punica_wrapper import punica_gpu

    from vllm_dflash.emulator.graph import kernel

    def times(x, weights, adapters, _order, _counts, _starts, _ids, no_adapters, *unused):
        each = weights[adapters.long(), 0] * ((adapters >= 0) & ~no_adapters)[:, None, None]
        return (each @ x[..., None])[..., 0]

    def shrink(x, stacks, out, *batch, **unused):
        for part, weights in zip(out, stacks, strict=True):
            part.copy_(times(x, weights, *batch) * batch[-1])

    def expand(xs, stacks, out, *batch, offset_start, add_inputs):
        for x, weights in zip(xs, stacks, strict=True):
            added = times(x, weights, *batch)
            out[:, offset_start : offset_start + added.shape[1]] += added
            offset_start += added.shape[1]

    punica_gpu.lora_shrink, punica_gpu.lora_expand = kernel(shrink), kernel(expand)
