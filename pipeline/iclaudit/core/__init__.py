"""The vocabulary of an audit, on NumPy and pandas alone."""
