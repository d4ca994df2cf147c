"""Typed settings. Nothing here imports TensorFlow."""
