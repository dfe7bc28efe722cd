"""Load a pretrained Hugging Face model into a run, and export the trained one in its format.

The model is built on the meta device, and each block is read as the launcher asks for it, so no
rank holds it whole. That needs files that have each weight as the model has it.
"""

import copy
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from launcher import Refusal, notice
from launcher.cache import cached
from launcher.text import read_chunks
from launcher.weights import WeightFiles, write_weights

from .hub import MORE_TEMPLATES, NOT_WEIGHTS, fetch_model
from .logits import Logits
from .probe import ModelTraits, probe_model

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
        keys = self._keys(model)
        for prefix, module in model.named_modules():
            own = module.named_parameters(prefix, recurse=False, remove_duplicate=False)
            vars(module)[_KEYS] = {name.rpartition(".")[2]: keys[name] for name, _ in own}
        for name, buffer in model.named_buffers():
            if name in keys:
                buffer.copy_(self._files[keys[name]])
        return model

    def fill(self, module: nn.Module) -> None:
        """Read a module's own parameters from the files, once they have been allocated."""
        if self.from_scratch:
            self._initialise(module)
        for name, key in vars(module).get(_KEYS, {}).items():
            weight = getattr(module, name)
            if weight.numel() and not weight.is_meta:  # or it is tied, and another block's
                _copy_rows(self._files[key], weight)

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

    def save(self, folder: Path, read: Callable[[str], Tensor]) -> None:
        """Write what `from_pretrained` loads, asking `read` for one weight at a time."""
        model = self.skeleton()
        if not self.is_direct:
            _save_converted(model, folder, read)
            return
        distinct = {*dict(model.named_parameters()), *dict(model.named_buffers())}
        write_weights(folder, {n: t for n, t in model.state_dict().items() if n in distinct}, read)
        model.config.architectures, model.config.dtype = [type(model).__name__], torch.float32
        model.config.save_pretrained(folder)
        for path in self.folder.glob("generation_config.json"):
            shutil.copyfile(path, folder / path.name)

    def stops(self) -> list[int]:
        """The tokens at which the model's own settings end a generation."""
        return _stops_of(self.skeleton().generation_config)

    def save_stops(self, folder: Path, tokens: list[str]) -> list[str]:
        """Have generation from an export also end at these tokens. Returns those that are new."""
        if not tokens:
            return []
        known = _stops_of(own := self.skeleton().generation_config)
        ids = dict(zip(tokens, self.tokenizer.convert_tokens_to_ids(tokens), strict=True))
        if new := [token for token in tokens if ids[token] not in known]:
            own.eos_token_id = [*known, *map(ids.get, new)]
            # Not `save_pretrained`, which refuses the inconsistent settings that many models have.
            values = own.to_diff_dict() | {"_from_model_config": False}
            (folder / "generation_config.json").write_text(json.dumps(values, indent=2) + "\n")
        return new

    def save_tokenizer(self, folder: Path) -> None:
        if self.has_tokenizer:
            self.tokenizer.save_pretrained(folder)

    def first_difference(self, read: Callable[[str], Tensor]) -> str | None:
        """The first weight in which the files differ from `read` by more than rounding."""
        model = self.skeleton()
        keys = self._keys(model) if any(self.folder.glob("model.safetensors*")) else {}
        for name, weight in model.named_parameters():
            if name in keys and (self.is_direct or weight is model.get_input_embeddings().weight):
                theirs = self._files[keys[name]]
                ours = read(name)[: len(theirs)] if theirs.ndim else read(name)
                if not torch.allclose(ours.float(), theirs.float(), rtol=2**-8, atol=1e-7):
                    return str(name)
        return None

    @cached_property
    def _files(self) -> WeightFiles:
        return WeightFiles(self.folder)

    def _keys(self, model: Any) -> dict[str, str]:
        """For the names in a model's `state_dict`, those in the files, where there are any."""
        tensors, found = model.state_dict(keep_vars=True), dict[int, str]()
        for name, tensor in tensors.items():
            for key in (name, name.removeprefix(f"{model.base_model_prefix}.")):
                if key in self._files:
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
        """Have transformers load a few layers, and see what they do and how they were stored."""
        has_files = any(self.folder.glob("model.safetensors*")) and not self.from_scratch
        skeleton = self.skeleton(is_resized=False)
        keys = self._keys(skeleton) if has_files else {}
        with _quietly():
            try:
                model, loading = self._first_layers(_layers_of_each_kind(skeleton))
                traits = probe_model(model)
            except Exception:  # some models do not work without their later layers
                model, loading = self._first_layers(None)
                traits = probe_model(model)
        loaded = model.state_dict()
        unlike = [name for name in skeleton.state_dict() if name not in keys] or [
            name
            for name, key in keys.items()
            if name in loaded and not torch.equal(loaded[name].float(), self._files[key].float())
        ]
        obstacle = unlike and f"transformers makes {unlike[0]} from other tensors of its files"
        obstacle = obstacle if has_files else "it has no safetensors files"
        findings = {
            "behaviour": traits,
            "obstacle": "" if self.from_scratch else obstacle,
            "missing": sorted(loading["missing_keys"]),
        }
        (folder / "findings.json").write_text(json.dumps(findings))

    def _first_layers(self, count: int | None) -> tuple[Any, dict[str, Any]]:
        from transformers import AutoModelForCausalLM

        config = copy.deepcopy(self.config)
        if count:
            text = config.get_text_config()
            text.num_hidden_layers = min(count, text.num_hidden_layers)
        if self.from_scratch:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            return model.eval(), {"missing_keys": []}
        model, loading = AutoModelForCausalLM.from_pretrained(
            self.folder, config=config, dtype=torch.float32, output_loading_info=True
        )
        return model, loading


def _save_converted(model: Any, folder: Path, read: Callable[[str], Tensor]) -> None:
    """transformers has to hold the whole model, to turn its weights into those of the files."""
    model.load_state_dict({name: read(name).float() for name in model.state_dict()}, assign=True)
    # It leaves a head untied, whatever the config says, if the files have one that differs.
    if torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        model.tie_weights()
    else:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = (
            False
        )
    model.save_pretrained(folder)


def _layers_of_each_kind(model: Any) -> int:
    """How many of its first layers a model needs to have every kind, and at least two."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    layers = max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))
    types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
    kinds = [(name, *layer.state_dict()) for name, layer in zip(types, layers, strict=False)]
    return max(2, *(kinds.index(kind) + 1 for kind in kinds))


def _on_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
    return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)


def _copy_rows(source: Tensor, target: Tensor) -> None:
    """Rows that the source lacks become the mean of those that it has."""
    if source.shape == target.shape:
        target.copy_(source)
    else:
        target[: len(source)] = source
        target[len(source) :] = target[: len(source)].float().mean(0)


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the warning and the progress bar that the layers which are left out would cause."""
    from transformers.utils import logging

    level, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bar:
            logging.enable_progress_bar()


def _stops_of(generation_config: Any) -> list[int]:
    known = generation_config.eos_token_id
    return [each for each in (known if isinstance(known, list) else [known]) if each is not None]
