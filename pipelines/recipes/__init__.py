"""The recipe's schema, its loader, and the shipped recipes."""
