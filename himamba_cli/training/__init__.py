"""`himamba train`: recipes, data, degradations, losses and the loop."""
