"""The parts of the recipes for Hugging Face models. Only their config keys are public.

Data flows from `records.py` (files) through `layouts.py` (columns) and `tokens.py` to `examples.py`
(the cache) and `batches.py`. Prompts and preferences go through `prompts.py` and `prompt_cache.py`
instead. `base.py` loads and exports the model, with `pretrained.py`, `exporting.py` and `lora.py`,
and `logits.py` runs it.
"""
