"""What the emulator lacks for latent attention: two compiled ops, and a kernel for prompts."""

from vllm import _custom_ops
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend


def write(latent, rope, cache, slots, *args, **kwargs):
    """A padding row's slot is -1. It goes to the null block, so that the shapes stay static."""
    slots, block = slots.clamp(min=0), cache.shape[1]
    for part, columns in (latent, slice(latent.shape[1])), (rope, slice(latent.shape[1], None)):
        cache[slots // block, slots % block, columns] = part[: len(slots)]


def gather(src_cache, dst, block_table, cu_seq_lens, seq_starts, **kwargs):
    for request, (begin, end) in enumerate(zip(cu_seq_lens, cu_seq_lens[1:], strict=False)):
        rows = src_cache[block_table[request].long()].flatten(0, 1)
        dst[begin:end] = rows[seq_starts[request] :][: end - begin]


def install():
    type(current_platform).get_mla_prefill_backend_cls = lambda *_: CPUSDPAMLAPrefillBackend
    _custom_ops.concat_and_cache_mla = write
    _custom_ops.gather_and_maybe_dequant_cache = _custom_ops.cp_gather_cache = gather
