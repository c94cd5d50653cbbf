"""Runs a float model, exactly or as if it were quantized, and shows what its tensors hold."""
