"""Configs and weight headers, from a folder or the Hugging Face hub, without the weights."""

import json
from pathlib import Path
from typing import Any

from vllm_dflash.checkpoints.drafter import Drafter, Shapes
from vllm_dflash.checkpoints.layouts import describe

_INDEX = "model.safetensors.index.json"


def read_drafter(model: str, revision: str | None = None) -> Drafter:
    """Raises a ValueError that says what is wrong with the checkpoint."""
    try:
        config = read_json(model, "config.json", revision)
        return describe(config, read_shapes(model, revision))
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot use {model!r} as the drafter: {error}.") from error


def read_json(model: str, name: str, revision: str | None = None) -> dict[str, Any]:
    path = locate(model, name, revision)
    try:
        # As strict as transformers, which reads the same file next.
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{name} must hold a JSON object")
    return content


def read_shapes(model: str, revision: str | None = None) -> Shapes | None:
    """None if only a download would tell; empty for a folder with no weights."""
    if Path(model).is_dir():
        return _folder_shapes(Path(model))
    import huggingface_hub

    try:
        files = huggingface_hub.get_safetensors_metadata(model, revision=revision).files_metadata
    except Exception:  # no safetensors, or no hub: its clients raise errors of many kinds
        return _folder_shapes(locate(model, "config.json", revision).parent) or None
    return {n: tuple(t.shape) for file in files.values() for n, t in file.tensors.items()}


def read_weight_names(model: str, revision: str | None = None) -> list[str]:
    """From the index if there is one, which spares a request for each shard. Empty if unknown."""
    try:
        return list(read_json(model, _INDEX, revision)["weight_map"])
    except FileNotFoundError:
        return list(read_shapes(model, revision) or ())


def download(model: str, revision: str | None = None, cache_dir: str | None = None) -> None:
    """Fetches a drafter's data into the hub's cache, and none of its code."""
    import huggingface_hub

    data = ["*.json", "*.safetensors", "mask_embedding.pt"]
    try:
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, cache_dir=cache_dir, allow_patterns=data
        )
    except Exception as error:
        raise ValueError(f"Cannot download {model!r}: {_summary(error)}.") from error
    # With no hub, the call returns whatever part of the snapshot is cached.
    if not any(Path(folder).glob("*.safetensors")):
        raise ValueError(f"Cannot download {model!r}: its weights are not in the cache.")


def locate(model: str, name: str, revision: str | None) -> Path:
    if Path(model).is_dir():
        if not (Path(model) / name).is_file():
            raise FileNotFoundError(f"the folder has no {name}")
        return Path(model) / name
    if Path(model).exists():
        raise FileNotFoundError("it is a file; name the folder that holds config.json")
    if model.startswith(("/", ".", "~")):
        raise FileNotFoundError("there is no such folder")
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(model, name, revision=revision))
    except Exception as error:
        raise FileNotFoundError(
            f"it is not a folder, and the hub gave no {name} for it ({_summary(error)})"
        ) from error


def _folder_shapes(folder: Path) -> Shapes:
    files = sorted(folder.glob("*.safetensors"))
    if (folder / _INDEX).is_file():  # as vLLM does, leave out files that the index does not name
        named = set(read_json(str(folder), _INDEX).get("weight_map", {}).values())
        files = [folder / name for name in sorted(named)]
    shapes: dict[str, tuple[int, ...]] = {}
    for file in files or sorted(folder.glob("pytorch_model*.bin")):
        try:
            shapes |= _pickled_shapes(file) if file.suffix == ".bin" else _header_shapes(file)
        except Exception as error:
            raise ValueError(f"{file.name} cannot be read: {_summary(error)}") from error
    return shapes


def _header_shapes(file: Path) -> Shapes:
    from safetensors import safe_open

    with safe_open(file, framework="numpy") as weights:
        names = weights.keys()
        return {name: tuple(weights.get_slice(name).get_shape()) for name in names}


def _pickled_shapes(file: Path) -> Shapes:
    import torch

    weights = torch.load(file, map_location="meta", weights_only=True)
    return {name: tuple(weight.shape) for name, weight in weights.items()}


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line:.200}"
