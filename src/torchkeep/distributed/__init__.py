"""Several ranks: agreeing, sharing out the writing, and joining what each wrote."""
