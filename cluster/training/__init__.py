"""The training loop and its optimisation step."""
