import torch._dynamo
from habana_frameworks import record

record("import core")
torch._dynamo.register_backend(lambda graph, inputs: graph.forward, name="hpu_backend")


def mark_step():
    record("mark_step")
