"""Turns tensors into the bytes of safetensors files, and reads them back."""
