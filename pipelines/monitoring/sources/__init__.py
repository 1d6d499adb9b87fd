"""Sources of frames. Each runs in a thread of its own, so that a fault or a stall in one delays no other."""
