"""One module per command. Each function is also the Python API of its command."""
