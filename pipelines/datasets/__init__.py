"""The table of frames, and the formats that are read into it and written from it."""
