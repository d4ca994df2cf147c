"""Code that several families of models share: input and output handling, caches and clients."""
