"""The content-addressed cache of stage outputs."""
