defaults: [bf16]
