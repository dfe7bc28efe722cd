_target_: launcher.recipes.char_lm.CharLM
text: null  # null trains on the documentation that ships inside Python
layers: 2
heads: 4
width: 96
context: 32
dropout: 0.0
held_out: 0.1
eval_characters: 200000
sample_characters: 400
