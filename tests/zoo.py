"""Tiny, randomly initialised instances of models that other people wrote, each as a recipe."""

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from launcher import Recipe

VOCABULARY, WIDTH, LENGTH = 12, 16, 6
LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
}
BERT = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.2,
}


class ZooRecipe(Recipe):
    """Samples are tokens with a mask that pads them, unless a subclass has others."""

    def model(self):
        torch.manual_seed(0)
        return self.build()

    def samples(self, count, generator):
        tokens = torch.randint(2, VOCABULARY, (count, LENGTH), generator=generator)
        lengths = torch.randint(3, LENGTH + 1, (count, 1), generator=generator)
        return tokens, (torch.arange(LENGTH) < lengths).long()

    def train_data(self):
        return TensorDataset(*self.samples(23, torch.Generator().manual_seed(1)))

    def eval_data(self):
        return TensorDataset(*self.samples(5, torch.Generator().manual_seed(2)))

    def export(self, model, folder):
        save_file(
            {k: v.clone() for k, v in model.state_dict().items()}, folder / "export.safetensors"
        )


class Encoder(ZooRecipe):
    def build(self):
        from transformers import BertConfig, BertForMaskedLM

        return BertForMaskedLM(BertConfig(vocab_size=VOCABULARY, max_position_embeddings=8, **BERT))

    def weight(self, batch):
        return int(batch[1].sum())

    def loss(self, model, batch):
        tokens, mask = batch
        labels = tokens.roll(1, 1).masked_fill(mask == 0, -100)
        return {"loss": model(input_ids=tokens, attention_mask=mask, labels=labels).loss}


class Decoder(ZooRecipe):
    """It fills a key-value cache as it trains, as such models do by default."""

    def build(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        return LlamaForCausalLM(LlamaConfig(use_cache=True, **LLAMA))

    def weight(self, batch):
        return int(batch[1][:, 1:].sum())

    def loss(self, model, batch):
        tokens, mask = batch
        labels = tokens.masked_fill(mask == 0, -100)
        return {"loss": model(input_ids=tokens, attention_mask=mask, labels=labels).loss}


class EncoderDecoder(Encoder):
    def build(self):
        from transformers import T5Config, T5ForConditionalGeneration

        sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": WIDTH, "num_layers": 2, "num_heads": 2}
        settings = {"dropout_rate": 0.0, "decoder_start_token_id": 0, "feed_forward_proj": "gelu"}
        return T5ForConditionalGeneration(T5Config(vocab_size=VOCABULARY, **sizes, **settings))

    def predict(self, model, batch):
        """Each sample's text is as long as its input, so ranks generate for different times."""
        tokens, mask = batch
        most = int(mask.sum(1).max())
        lengths = {"min_new_tokens": most, "max_new_tokens": most}
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        # One allowed token, since a tie between two that rounding decides would be no fault.
        forced = {"prefix_allowed_tokens_fn": lambda row, text: [2 + len(text)]}
        found = model.generate(
            input_ids=tokens, attention_mask=mask, **lengths, **options, **forced
        )
        logits = torch.stack(found.logits, 1).float().square().mean(2)
        return (logits * mask[:, :most]).sum(1)

    def score(self, rows):
        return {"generated": rows.mean()}


class Vision(ZooRecipe):
    def build(self):
        from transformers import ViTConfig, ViTForImageClassification

        return ViTForImageClassification(
            ViTConfig(image_size=8, patch_size=4, num_labels=3, **BERT)
        )

    def samples(self, count, generator):
        images = torch.randn(count, 3, 8, 8, generator=generator)
        return images, images.mean((2, 3)).argmax(1)

    def loss(self, model, batch):
        return {"loss": model(pixel_values=batch[0], labels=batch[1]).loss}


class Experts(Decoder):
    def build(self):
        from transformers import MixtralConfig, MixtralForCausalLM

        return MixtralForCausalLM(
            MixtralConfig(num_local_experts=4, num_experts_per_tok=2, **LLAMA)
        )


class UNet(ZooRecipe):
    def build(self):
        from diffusers import UNet2DModel

        return UNet2DModel(
            in_channels=1,
            out_channels=1,
            block_out_channels=(8, 8),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            norm_num_groups=2,
            attention_head_dim=4,
        )

    def samples(self, count, generator):
        images, noise = torch.randn(2, count, 1, 4, 4, generator=generator)
        return images + noise, torch.randint(10, (count,), generator=generator), noise

    def loss(self, model, batch):
        return {"loss": functional.mse_loss(model(batch[0], batch[1]).sample, batch[2])}


class Lora(Decoder):
    def build(self):
        from peft import LoraConfig, get_peft_model

        return get_peft_model(super().build(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


class Transformer(Encoder):
    def build(self):
        body = nn.Transformer(WIDTH, 2, 1, 1, WIDTH, 0.0, "gelu", batch_first=True)
        parts = {"embed": nn.Embedding(VOCABULARY, WIDTH), "head": nn.Linear(WIDTH, VOCABULARY)}
        return nn.ModuleDict({"body": body, **parts})

    def hidden(self, model, x, padding):
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return model.body(x, x, **masks)

    def loss(self, model, batch):
        tokens, mask = batch
        logits = model.head(self.hidden(model, model.embed(tokens), mask == 0))
        labels = tokens.roll(1, 1).masked_fill(mask == 0, -100)
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class Lstm(Transformer):
    def build(self):
        model = super().build()
        model["body"] = nn.LSTM(WIDTH, WIDTH, num_layers=2, batch_first=True)
        return model

    def hidden(self, model, x, padding):
        return model.body(x)[0]


ZOO = {
    "BERT": Encoder,
    "Llama, with its cache": Decoder,
    "T5, with generate": EncoderDecoder,
    "ViT": Vision,
    "Mixtral": Experts,
    "UNet": UNet,
    "LoRA": Lora,
    "nn.Transformer": Transformer,
    "nn.LSTM": Lstm,
}

# The engines under which a model is refused, and the message.
REFUSED = {}
