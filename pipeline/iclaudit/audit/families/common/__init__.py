"""What several families of models share: running the user's code, encoding, caches and clients."""
