"""A drafter that we picked is left out where the engine would not fit on the card with it."""

import json
import math
import struct
from unittest import mock

import pytest

from tests.config.configs import log_of, warmed
from tests.support import shared_engine, tiny
from vllm_dflash.settings import settings_of

process = shared_engine(warmed)
GIB = 1 << 30
# An 8B model, whose cache takes 144 KiB a token.
SHAPE = dict(hidden_size=4096, intermediate_size=12288, vocab_size=151936, head_dim=128)
SHAPE |= dict(num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=40960)
TARGET = SHAPE | dict(num_hidden_layers=36, architectures=["Qwen3ForCausalLM"], model_type="qwen3")


def write(path, config, shapes):
    """A checkpoint in bfloat16 whose weights are a hole in the file."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = dict(dtype="BF16", shape=shape, data_offsets=[start, end])
    text = json.dumps(header).encode()
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    with open(path / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def shipping_dflash(path):
    shapes = {name: (151936, 4096) for name in ("model.embed_tokens", "lm_head")}
    for index in range(36):
        shapes |= tiny.layer_shapes(f"model.layers.{index}", TARGET, 4096, {})
    write(path, TARGET, shapes)
    drafter = tiny.DRAFTER | tiny.DRAFTERS["dflash"] | SHAPE
    drafter |= dict(num_hidden_layers=5, num_target_layers=36, layer_types=["full_attention"] * 5)
    write(path / "dflash", drafter, tiny.drafter_shapes("dflash", drafter))
    return path


@process
@pytest.mark.parametrize(
    "gib, flags, kept",
    [
        (80, {}, True),
        (27, {}, False),  # plain decoding fits, in 21 GiB and its activations
        (27, dict(max_model_len=4096), True),
        (27, dict(max_model_len=-1), True),
        (27, dict(kv_cache_dtype="fp8"), True),
        (27, dict(quantization="fp8"), True),
        (27, dict(tensor_parallel_size=2, distributed_executor_backend="mp"), True),
        (80, dict(gpu_memory_utilization=0.3), False),
        (80, dict(kv_cache_memory_bytes=60 * GIB), False),
        (20, dict(max_model_len=4096), False),
    ],
)
def test_the_card_and_the_flags_decide(build, tmp_path, gib, flags, kept):
    from vllm.platforms import current_platform

    from vllm_dflash.model_executor.config import memory

    target = shipping_dflash(tmp_path)
    usual = dict(dtype="bfloat16", max_model_len=None, skip_tokenizer_init=True)
    usual |= dict(max_num_seqs=256, max_num_batched_tokens=2048)
    with (
        mock.patch.object(memory, "card_bytes", return_value=gib * GIB),
        current_platform.with_a_gpus_dtypes(),
    ):
        config, log = log_of(lambda: build(target, **usual | flags))
        named = build(target, target / "dflash", **usual | flags)
    assert (settings_of(config).drafter is not None) == kept == ("would need about" not in log)
    assert settings_of(named).drafter
