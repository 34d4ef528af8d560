"""The far ends of K/V connectors, for a machine with no GPU and no second instance."""

import ctypes
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class LateCopies(OffloadingWorker):
    """Copies for vLLM's offloading connector. While `stalled`, a store waits until it is forced."""

    def __init__(self):
        self.host, self.pending, self.done = {}, {}, []
        self.stalled, self.forced = False, 0

    @staticmethod
    def pages(device, chunks):
        """Each page's key on the host, its address and its size."""
        keys, chunks = [], iter(chunks.block_ids.tolist())
        for blocks, refs in zip(
            device.group_block_counts, device.group_data_ref_counts, strict=True
        ):
            own = [next(chunks) for _ in range(blocks)]
            keys += [(chunk, ref) for ref in range(refs) for chunk in own]
        return zip(keys, device.ptrs.tolist(), device.sizes.tolist(), strict=True)

    def submit_store(self, job_id, device_ptrs, dst_spec):
        self.pending[job_id] = self.pages(device_ptrs, dst_spec)
        if not self.stalled:
            self.store({job_id})
        return True

    def store(self, job_ids):
        for job_id in job_ids:
            pages = self.pending.pop(job_id)
            self.host |= {key: ctypes.string_at(at, size) for key, at, size in pages}
            self.done.append(TransferResult(job_id, True))

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        for key, at, size in self.pages(device_ptrs, src_spec):
            ctypes.memmove(at, self.host[key], size)
        self.done.append(TransferResult(job_id, True))
        return True

    def wait(self, job_ids):
        late = self.pending.keys() & job_ids
        self.forced += len(late)
        self.store(late)

    make_compute_wait = wait

    def get_finished(self):
        if not self.stalled:
            self.store(list(self.pending))
        done, self.done = self.done, []
        return done


class HostSpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return LateCopies()


@dataclass
class Arrivals(KVConnectorMetadata):
    requests: dict = field(default_factory=dict)  # by id: its prompt and its blocks


class RemotePrefill(KVConnectorBase_V1):
    """The decode side of disaggregated prefill, where transformers reads the prompts.

    As from an instance with no drafter, only the target's K/V arrives. The drafter's is NaN.
    """

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.arrivals, self.arrived = Arrivals(), set()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        missing = 0 if request.num_preemptions else request.num_prompt_tokens - num_computed_tokens
        return missing, missing > 0

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            (own,) = blocks.get_block_ids()
            self.arrivals.requests[request.request_id] = request.prompt_token_ids, own

    def build_connector_meta(self, scheduler_output):
        arrivals, self.arrivals = self.arrivals, Arrivals()
        return arrivals

    def register_kv_caches(self, kv_caches):
        self.model = AutoModelForCausalLM.from_pretrained(self._vllm_config.model_config.model)
        self.caches = dict(kv_caches)

    def start_load_kv(self, forward_context, **kwargs):
        for req_id, (prompt, blocks) in self._get_connector_metadata().requests.items():
            for cache in self.caches.values():
                cache[blocks] = torch.nan
            past = self.model.float()(torch.tensor([prompt])).past_key_values
            for index, layer in enumerate(past.layers):
                cache = self.caches[f"model.layers.{index}.self_attn.attn"]
                cache[blocks] = 0
                places, page = torch.arange(len(prompt)), cache.shape[2]
                both = torch.cat([layer.keys[0], layer.values[0]], -1).transpose(0, 1)
                cache[torch.tensor(blocks)[places // page], :, places % page] = both
            self.arrived.add(req_id)

    def get_finished(self, finished_req_ids):
        arrived, self.arrived = self.arrived, set()
        return None, arrived

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

    def wait_for_save(self):
        pass


class BetweenLayers(RemotePrefill):
    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config):
        return True
