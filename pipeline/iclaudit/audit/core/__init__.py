"""The vocabulary of an audit. It needs only NumPy and pandas."""
