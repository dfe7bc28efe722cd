_target_: their_recipe.Theirs
data: data.jsonl
folder: somewhere/else
sizes: {hidden: [6]}
shape: [2, 3]
activation: torch.nn.Tanh
norm: {_target_: torch.nn.LayerNorm, eps: 0.01}
penalty: {_target_: torch.nn.functional.l1_loss}
head: {_target_: torch.nn.Identity}
extras:
  layers: [{_target_: torch.nn.ReLU}]
  text: \${not a key}
tag: 7
rate: 2
