"""Image codecs, resizing, drawing and scene analysis."""
