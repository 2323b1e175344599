"""Tensors to bytes and back: the snapshot buffer, safetensors files, chunks."""
