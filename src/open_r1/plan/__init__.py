"""`open-r1 plan`: the memory of a training command, from a config and flags alone."""
