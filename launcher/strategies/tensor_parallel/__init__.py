"""Split the linear layers of a block between ranks, on torch's DTensor, underneath FSDP2."""
