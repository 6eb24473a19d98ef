"""What the model is shown at each step, and what its answer must rest on."""
