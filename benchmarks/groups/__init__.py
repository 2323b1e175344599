"""Each module here is a group, found by its file name. It defines `run(setup: Setup) -> list[Table]`."""
