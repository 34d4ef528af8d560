"""Torch in place of some of vLLM's own kernels, for the emulator."""

from collections import defaultdict

import torch


def hasten_sampler():
    """Interpreted, these take most of a step."""
    from vllm.v1.sample.ops import topk_topp_sampler as filters
    from vllm.v1.sample.ops import topk_topp_triton
    from vllm.v1.worker.gpu.sample import gumbel, logprob, sampler

    from vllm_dflash.emulator.graph import kernel
    from vllm_dflash.spec_decode.step import sampling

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
    for module in (filters, topk_topp_triton):  # each release looks it up in one
        module.apply_top_k_top_p_triton = narrow
    logprob._ranks_kernel = defaultdict(lambda: rank)  # for any grid
    logprob.compute_token_logprobs = lambda x, ids: x.log_softmax(1).gather(1, ids.long())
