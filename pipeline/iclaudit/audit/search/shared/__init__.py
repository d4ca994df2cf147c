"""One edit against many queries."""
