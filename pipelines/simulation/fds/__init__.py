"""Input decks and output readers for the Fire Dynamics Simulator."""
