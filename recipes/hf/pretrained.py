"""Load a pretrained Hugging Face model into a run.

The model is built on the meta device, and each block is read as the launcher asks for it, so no
rank holds it whole. That needs files that have each weight as the model has it.
"""

import copy
import json
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from launcher import Refusal, notice
from launcher.cache import cached
from launcher.text import read_chunks
from launcher.weights import WeightFiles

from .hub import MORE_TEMPLATES, NOT_WEIGHTS, fetch_model
from .logits import Logits
from .probe import ModelTraits
from .trial_load import try_loading

_KEYS = "pretrained_keys"  # on a module: the name in the files of each of its own parameters


class Pretrained:
    """A pretrained model's config, tokenizer and weights, each loaded on first use.

    `name` is a folder that `save_pretrained` wrote, or a name on the hub. With `from_scratch`, the
    weights are drawn as transformers draws them, and the folder needs no more than its config.
    """

    def __init__(
        self,
        name: str,
        chat_template: Path | None,
        revision: str | None = None,
        from_scratch: bool = False,
        key: str = "recipe.model",
    ) -> None:
        self.name, self._chat_template, self.revision = name, chat_template, revision
        self.from_scratch, self.key = from_scratch, key

    @cached_property
    def folder(self) -> Path:
        own = Path(self.name).expanduser()
        if own.is_dir():
            return own
        return fetch_model(self.key, self.name, self.revision, not self.from_scratch)

    def check_folder(self) -> None:
        is_path = self.name.startswith((".", "/", "~")) or Path(self.name).exists()
        if is_path and not Path(self.name, "config.json").expanduser().is_file():
            raise Refusal(
                f"{self.key}={self.name} is not a folder with a config.json.\n"
                "Give one that save_pretrained wrote, or a name on the Hugging Face hub."
            )

    @property
    def address(self) -> str:
        """What `from_pretrained` finds it by, from any directory."""
        return str(self.folder.absolute()) if Path(self.name).expanduser().is_dir() else self.name

    @property
    def tokenizer_files(self) -> list[object]:
        """What the tokens depend on, for the cache."""
        found = sorted(
            path for pattern in (*NOT_WEIGHTS, MORE_TEMPLATES) for path in self.folder.glob(pattern)
        )
        return [*found, self._chat_template]

    @property
    def has_tokenizer(self) -> bool:
        return any(any(self.folder.glob(f"{stem}*")) for stem in ("tokenizer", "vocab", "spiece"))

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer: Any = AutoTokenizer.from_pretrained(self.folder) if self.has_tokenizer else None
        if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise Refusal(
                f"{self.key}={self.name} has no tokenizer.\n"
                "Save the model's tokenizer in the same folder, with save_pretrained."
            )
        if self._chat_template:
            tokenizer.chat_template = "".join(read_chunks(self._chat_template))
        return tokenizer

    @cached_property
    def config(self) -> Any:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except (ValueError, OSError) as error:
            raise Refusal(f"transformers cannot read {self.key}={self.name}: {error}") from None
        is_translator = getattr(config, "is_encoder_decoder", False)
        if is_translator or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise self._not_causal(f"it is a {config.model_type} model")
        if getattr(config, "quantization_config", None):
            raise Refusal(f"{self.key}={self.name} is quantised.\nUse its original weights.")
        return config

    def _not_causal(self, cause: str) -> Refusal:
        return Refusal(
            f"{self.key}={self.name} is not a causal language model: {cause}.\n"
            "Use a decoder such as GPT-2 or Llama, or write a recipe for this one."
        )

    @property
    def traits(self) -> ModelTraits:
        return ModelTraits(*self._probe_results["behaviour"])

    @cached_property
    def logits(self) -> Logits:
        return Logits(self.traits, self.config)

    @property
    def is_direct(self) -> bool:
        """Whether the weights go from the files into the shards as they are."""
        return not self._probe_results["obstacle"]

    @cached_property
    def added_tokens(self) -> int:
        """How many of the tokenizer's tokens the embedding has no row for."""
        needed = max(self.tokenizer.get_vocab().values()) + 1 if self.has_tokenizer else 0
        return int(max(0, needed - self.config.get_text_config().vocab_size))

    @property
    def vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size + self.added_tokens)

    def check(self, context: int) -> None:
        has_weights = any(self.folder.glob("*.safetensors")) or any(self.folder.glob("*.bin"))
        if not (has_weights or self.from_scratch):
            raise Refusal(
                f"{self.key}={self.name} has no weights.\n"
                "To train its architecture from new ones, add recipe.from_scratch=true."
            )
        if not self.traits.is_causal:
            raise self._not_causal("a position sees the tokens after it, which are the answers")
        most = getattr(self.config.get_text_config(), "max_position_embeddings", None) or context
        if context > most > 0:
            raise Refusal(f"{self.name} takes {most} tokens at most.\nUse recipe.context={most}.")
        if self._changes_positions_past(context):
            notice(
                f"{self.name} encodes positions in another way once a row is long, so a short "
                "example's loss depends on the others of its micro-batch."
            )
        if self.added_tokens and not self.from_scratch:
            notice(
                f"the tokenizer has {self.added_tokens} more tokens than the embedding has rows, "
                "so the embedding is resized. Each new row starts as the mean of the others."
            )
        if missing := self._probe_results["missing"]:
            notice(f"warning: the files of {self.name} lack {missing[0]}, which starts at random.")
        elif not self.is_direct:
            notice(
                f"every rank loads {self.name} whole, since {self._probe_results['obstacle']}. If "
                "it is too large for that, save it with "
                "save_pretrained(DIR, save_original_format=False)."
            )

    def _changes_positions_past(self, context: int) -> bool:
        text = self.config.get_text_config()
        rope = getattr(text, "rope_scaling", None) or {}
        key = "original_max_position_embeddings"
        is_longrope = rope.get("rope_type", rope.get("type")) == "longrope"
        return is_longrope and context > rope.get(key, getattr(text, key, context))

    def why_packing_fails(self, context: int) -> str | None:
        if not self.traits.can_pack:
            return "it mixes them"
        if not self.traits.has_plain_loss:
            return "a term of its loss needs them apart"
        chunk = getattr(self.config.get_text_config(), "attention_chunk_size", None) or context
        return f"it cuts each row's attention every {chunk} tokens" if chunk < context else None

    def build(self) -> Any:
        """The model, with its parameters on the meta device if `fill` can give them values."""
        if not self.is_direct:
            return self.whole()
        model = self.skeleton()
        if self.from_scratch:
            return model
        keys = self.keys(model)
        for prefix, module in model.named_modules():
            own = module.named_parameters(prefix, recurse=False, remove_duplicate=False)
            vars(module)[_KEYS] = {name.rpartition(".")[2]: keys[name] for name, _ in own}
        for name, buffer in model.named_buffers():
            if name in keys:
                buffer.copy_(self.files[keys[name]])
        return model

    def fill(self, module: nn.Module) -> None:
        """Read a module's own parameters from the files, once they have been allocated."""
        if self.from_scratch:
            self._initialise(module)
        for name, key in vars(module).get(_KEYS, {}).items():
            weight = getattr(module, name)
            if weight.numel() and not weight.is_meta:  # or it is tied, and another block's
                _copy_rows(self.files[key], weight)

    @cached_property
    def _initialise(self) -> Callable[[nn.Module], None]:
        """The model's own rule for one module's weights, which has no public name."""
        return partial(self.skeleton()._init_weights)  # noqa: SLF001

    def whole(self) -> Any:
        """The model as transformers loads it, in fp32 and with all its weights in memory."""
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32).train()
        if self.added_tokens:
            rows = self.config.get_text_config().vocab_size
            model.resize_token_embeddings(rows + self.added_tokens, mean_resizing=False)
            for table in (model.get_input_embeddings(), model.get_output_embeddings()):
                for weight in table.parameters():
                    _copy_rows(weight.data[:rows].clone(), weight.data)
        return model

    def skeleton(self, is_resized: bool = True) -> Any:
        """The model with parameters on the meta device. Buffers, which files may lack, are real."""
        from transformers import AutoModelForCausalLM, GenerationConfig

        config = copy.deepcopy(self.config)
        config.get_text_config().vocab_size += self.added_tokens * is_resized
        with register_module_parameter_registration_hook(_on_meta):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        if (self.folder / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(self.folder)
        return model

    def stops(self) -> list[int]:
        """The tokens at which the model's own settings end a generation."""
        return stops_of(self.skeleton().generation_config)

    @cached_property
    def files(self) -> WeightFiles:
        return WeightFiles(self.folder)

    def keys(self, model: Any) -> dict[str, str]:
        """For the names in a model's `state_dict`, those in the files, where there are any."""
        if not any(self.folder.glob("model.safetensors*")):
            return {}
        tensors, found = model.state_dict(keep_vars=True), dict[int, str]()
        for name, tensor in tensors.items():
            for key in (name, name.removeprefix(f"{model.base_model_prefix}.")):
                if key in self.files:
                    found.setdefault(id(tensor), key)
        return {name: found[id(tensor)] for name, tensor in tensors.items() if id(tensor) in found}

    @cached_property
    def _probe_results(self) -> dict[str, Any]:
        import transformers

        files = sorted(path for path in self.folder.iterdir() if path.is_file())
        inputs = [transformers.__version__, *files, ModelTraits._fields, self.from_scratch]
        folder = cached("hf_model", inputs, self._probe)
        findings: dict[str, Any] = json.loads((folder / "findings.json").read_text())
        return findings

    def _probe(self, folder: Path) -> None:
        skeleton = self.skeleton(is_resized=False)
        source, keys = (None, {}) if self.from_scratch else (self.folder, self.keys(skeleton))
        findings = try_loading(skeleton, self.config, source, keys)
        (folder / "findings.json").write_text(json.dumps(findings))


def _on_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
    return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)


def _copy_rows(source: Tensor, target: Tensor) -> None:
    """Rows that the source lacks become the mean of those that it has."""
    if source.shape == target.shape:
        target.copy_(source)
    else:
        target[: len(source)] = source
        target[len(source) :] = target[: len(source)].float().mean(0)


def stops_of(generation_config: Any) -> list[int]:
    known = generation_config.eos_token_id
    return [each for each in (known if isinstance(known, list) else [known]) if each is not None]
