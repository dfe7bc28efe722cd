"""`estimate`: what a run will need, found without a device and without the model's memory."""
