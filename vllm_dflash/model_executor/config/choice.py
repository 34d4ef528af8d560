"""Which drafter a target gets: the user's, its own, its published one, or none."""

import copy
import re
from dataclasses import dataclass, replace
from typing import get_args

from transformers import PreTrainedConfig
from vllm.config.speculative import MTPModelTypes, SpeculativeConfig
from vllm.transformers_utils.repo_utils import get_subfolder_path, list_filtered_repo_files

from vllm_dflash.checkpoints import (
    Drafter,
    Target,
    describe,
    files,
    mismatches,
    published_drafter,
    read_drafter,
)
from vllm_dflash.checkpoints.keys import Keys

_SUBFOLDERS = ("dspark", "dflash", "eagle3", "eagle", "mtp")


@dataclass(frozen=True)
class Choice:
    drafter: Drafter | None
    model: str | None  # None: no drafter, or one inside the target's own weights
    origin: str  # for the log
    published: bool = False  # we picked the repository, so none of its code may run
    warning: str | None = None


@dataclass(frozen=True)
class Chooser:
    target: str
    target_config: PreTrainedConfig
    target_revision: str | None = None
    revision: str | None = None  # the drafter's
    cache_dir: str | None = None
    download: bool = True

    def choose(self, model: str | None) -> Choice:
        """Raises a ValueError only for a drafter that the user named."""
        if model is not None and model != self.target:
            return Choice(self._fitting(model), model, "named in the settings")
        if model is not None:
            return self._built_in() or Choice(self._fitting(model), model, "the target itself")
        warnings: list[str] = []
        for find in (self._in_subfolder, self._built_in, self._published):
            try:
                if choice := find():
                    return replace(choice, warning=" ".join(warnings) or None)
            except (OSError, ValueError) as error:
                warnings.append(str(error))
        origin = "none could be used" if warnings else "none is shipped or known for this target"
        return Choice(None, None, origin, warning=" ".join(warnings) or None)

    def _fitting(self, model: str) -> Drafter:
        drafter = read_drafter(model, self.revision)
        text = self.target_config.get_text_config()
        target = Target(text.hidden_size, text.vocab_size, text.num_hidden_layers)
        if found := mismatches(drafter, target):
            # Many plain language models carry an MTP layer, and are taken for that layer.
            hint = ' To draft with a whole model, use "method": "draft_model".'
            raise ValueError(
                f"The drafter {model!r} was not made for {self.target!r}: {'; '.join(found)}."
                + hint * (drafter.family == "mtp")
            )
        return drafter

    def _in_subfolder(self) -> Choice | None:
        configs = list_filtered_repo_files(self.target, ["config.json"], self.target_revision)
        name = next((name for name in _SUBFOLDERS if f"{name}/config.json" in configs), None)
        if name is None:
            return None
        if self.download:
            folder = get_subfolder_path(self.target, name, self.target_revision, self.cache_dir)
        else:
            config = files.locate(self.target, f"{name}/config.json", self.target_revision)
            folder = str(config.parent)
        return Choice(self._fitting(folder), folder, "shipped with the target")

    def _built_in(self) -> Choice | None:
        keys = Keys(self.target_config.to_dict())
        if keys.get("dspark_block_size", "dspark_target_layer_ids"):
            drafter = describe(keys.root, None)
        elif not (keys.mtp_layers() or keys.get("mtp_config")):
            return None
        else:
            # vLLM derives the drafter's config from the target's, for the models that it knows.
            draft = SpeculativeConfig.hf_config_override(copy.deepcopy(self.target_config))
            modules = getattr(draft, "n_predict", None) or 1
            if "DSpark" in draft.architectures[0]:
                drafter = describe(draft.to_dict(), None)
            elif draft.model_type in get_args(MTPModelTypes) and self._has_mtp_weights(keys):
                drafts = modules if modules > 1 else None
                drafter = Drafter("mtp", drafts=drafts, **keys.dimensions())
            else:
                return None
        return Choice(drafter, None, "built into the target")

    def _has_mtp_weights(self, keys: Keys) -> bool:
        """Fine-tunes and quantized exports often keep the config key and drop the layers."""
        extra = re.compile(rf"mtp|nextn|model\.layers\.{keys.size('num_hidden_layers')}\.")
        names = files.read_weight_names(self.target, self.target_revision)
        return not names or any(extra.search(name) for name in names)

    def _published(self) -> Choice | None:
        if (model := published_drafter(self.target)) is None:
            return None
        drafter = self._fitting(model)
        if self.download:  # now, while a failure can still fall back on copying
            files.download(model, self.revision, self.cache_dir)
        return Choice(drafter, model, "the target's published drafter", published=True)
