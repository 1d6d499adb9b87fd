"""One module per label format. `read_labels` returns None for a directory that has no labels in its format."""
