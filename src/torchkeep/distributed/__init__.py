"""Lets several ranks agree, share out the writing of a checkpoint, and join what each wrote."""
