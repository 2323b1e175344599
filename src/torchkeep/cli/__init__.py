"""The `torchkeep` command.

Importing torch takes seconds, so no file here imports it. A verb that needs it imports its tool when it runs.
"""
