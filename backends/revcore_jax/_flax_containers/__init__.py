"""A list of steps as a Flax module. Neither family imports the other."""
