defaults: ["32"]
