"""The `torchkeep` command. One file for each verb; none imports torch until it runs."""
