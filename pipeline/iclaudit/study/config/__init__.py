"""The typed, validated settings of a study's YAML config. Nothing here imports TensorFlow."""
