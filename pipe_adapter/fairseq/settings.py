"""Read and change the settings that a fairseq checkpoint was saved with."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from pipe_adapter.fairseq import keys

_SUFFIX = "_pipeline_parallel"
_ORDINARY = (
    "transformer",
    "transformer_iwslt_de_en",
    "transformer_tiny",
    "transformer_vaswani_wmt_en_de_big",
    "transformer_vaswani_wmt_en_fr_big",
    "transformer_wmt_en_de",
    "transformer_wmt_en_de_big",
    "transformer_wmt_en_de_big_t2t",
)
# A checkpoint spells out every size, so any architecture of the right model will do for the rest.
_TWINS = ("transformer_iwslt_de_en", "transformer_wmt_en_de_big")

# Options that change what the ordinary model computes, and that the pipeline's layers never read.
_IGNORED_BY_PIPELINE = (
    "adaptive_input",
    "base_layers",
    "cross_self_attention",
    "decoder_layers_to_keep",
    "decoder_xformers_att_config",
    "encoder_layers_to_keep",
    "encoder_xformers_att_config",
    "merge_src_tgt_embed",
    "no_cross_attention",
    "no_scale_embedding",
    "quant_noise_pq",
    "scale_attn",
    "scale_fc",
    "scale_heads",
    "scale_resids",
)
# Options that both models read, to different effect.
_READ_DIFFERENTLY = ("adaptive_softmax_cutoff", "layernorm_embedding")

HALF_FLAGS = tuple(
    f"pipeline_{half}_{what}" for half in ("encoder", "decoder") for what in ("balance", "devices")
)
LIST_FLAGS = ("pipeline_balance", "pipeline_devices", *HALF_FLAGS)


def flag_for(setting: str) -> str:
    """A setting's name on the command line."""
    return f"--{setting.replace('_', '-')}"


def as_flag(numbers: Iterable[int]) -> str:
    """A list as fairseq's flags take it."""
    return f"[{','.join(map(str, numbers))}]"


def is_pipeline_arch(arch: Any) -> bool:
    return _model_of(arch) == "pipeline_parallel_transformer" or arch in (
        twin + _SUFFIX for twin in _TWINS
    )


def is_ordinary_arch(arch: Any) -> bool:
    return arch in _ORDINARY or _model_of(arch) == "transformer"


def _model_of(arch: Any) -> str | None:
    """Users register architectures of their own, which only a running fairseq knows."""
    registry = getattr(sys.modules.get("fairseq.models"), "ARCH_MODEL_NAME_REGISTRY", {})
    return registry.get(arch)


class Settings:
    """A view of a checkpoint's ``cfg``, and of the ``args`` that fairseq 0.10 and older saved."""

    def __init__(self, checkpoint: Mapping[str, Any]) -> None:
        cfg = checkpoint.get("cfg") or {}
        self._models = _tables([checkpoint.get("args"), cfg.get("model")])
        self._sections = _tables(cfg.values())
        if not self._models:
            raise ValueError("the checkpoint has no model settings, under cfg or args.")

    def get(self, name: str, default: Any = None) -> Any:
        found = (table[name] for table in self._models + self._sections if name in table)
        return next(found, default)

    def update(self, **values: Any) -> None:
        """Set the model's values, and the copies that other sections keep of them."""
        for table in self._sections:
            table.update({k: v for k, v in values.items() if k in table and k != "_name"})
        for table in self._models:
            if isinstance(table, dict):
                table.update(values)
            else:
                with sys.modules["omegaconf"].open_dict(table):
                    table.update(values)

    @property
    def arch(self) -> Any:
        return self._models[0].get("_name") or self._models[0].get("arch")

    @property
    def tied_tables(self) -> list[str]:
        """The embedding tables that are an earlier one under another name."""
        if self.get("share_all_embeddings"):
            return [keys.TARGET_TABLE, keys.OUTPUT_TABLE]
        return [keys.OUTPUT_TABLE] if self.get("share_decoder_input_output_embed") else []

    def table_names(self) -> dict[str, list[str]]:
        """The names that a pipeline with these settings gives its tables' chunks."""
        chunks = [f"embed_tokens.{i}.weight" for i in range(self.get("num_embedding_chunks") or 1)]
        source, target = (
            ["embed_tokens.weight"] if self.get(f"{half}_embed_path") else chunks
            for half in ("encoder", "decoder")
        )
        target = source if keys.TARGET_TABLE in self.tied_tables else target
        output = target if self.tied_tables else ["embed_tokens"]
        return {keys.SOURCE_TABLE: source, keys.TARGET_TABLE: target, keys.OUTPUT_TABLE: output}

    def check_crossing(self, to_pipeline: bool) -> None:
        """Refuse a model that the other architecture would not compute."""
        if not (is_ordinary_arch(self.arch) or is_pipeline_arch(self.arch)):
            raise ValueError(
                f"the checkpoint is of --arch {self.arch}, and only fairseq's own transformer has "
                "both an ordinary and a pipeline form.\nKeep that architecture."
            )
        options = _READ_DIFFERENTLY + (_IGNORED_BY_PIPELINE if to_pipeline else ())
        if used := [flag_for(name) for name in options if self.get(name)]:
            other = "pipeline" if to_pipeline else "ordinary"
            raise ValueError(
                f"the checkpoint was trained with {' and '.join(used)}, for which fairseq's "
                f"{other} transformer would compute something else.\n"
                "Keep the architecture that it was saved with."
            )

    def modernise(self) -> None:
        """Replace what the files of 2020 are known to hold, and today's fairseq refuses."""
        if self.get("ddp_backend") == "simple":
            self.update(ddp_backend="legacy_ddp")
        if isinstance(aligns := self.get("print_alignment"), bool):
            self.update(print_alignment="hard" if aligns else None)

    def become_pipeline(self, arch: str | None = None) -> None:
        arch = arch or self._twin() + _SUFFIX
        self.update(
            _name=arch,
            arch=arch,
            num_embedding_chunks=self.get("num_embedding_chunks") or 1,
            pipeline_model_parallel=True,
            pipeline_chunks=self.get("pipeline_chunks") or 1,
            pipeline_checkpoint=self.get("pipeline_checkpoint") or "never",
        )

    def become_ordinary(self, arch: str | None = None) -> None:
        arch = arch or self._twin()
        self.update(
            _name=arch,
            arch=arch,
            pipeline_model_parallel=False,
            **dict.fromkeys(LIST_FLAGS),
            **{name: type(self.get(name))() for name in _IGNORED_BY_PIPELINE if self.get(name)},
        )

    def _twin(self) -> str:
        """The nearest architecture that fairseq has in both forms."""
        arch = str(self.arch).removesuffix(_SUFFIX)
        return arch if arch in _TWINS else _TWINS[0]


def _tables(sections: Iterable[Any]) -> list[MutableMapping[str, Any]]:
    opened = (vars(section) if isinstance(section, Namespace) else section for section in sections)
    return [table for table in opened if isinstance(table, MutableMapping)]
