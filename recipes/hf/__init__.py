"""The parts of the `hf_causal_lm` recipe. Only their config keys are public.

Data flows from `records.py` (files) through `layouts.py` (columns) and `tokens.py` to `examples.py`
(the cache) and `batches.py`. `pretrained.py` and `lora.py` load and export the model.
"""
