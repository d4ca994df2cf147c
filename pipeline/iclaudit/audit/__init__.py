"""How many rows of a table must change to move a prediction."""
