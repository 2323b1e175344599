"""The GPU suite. `python -m tests.gpu` runs it on a real CUDA device if there is one, and else on an imitation."""
