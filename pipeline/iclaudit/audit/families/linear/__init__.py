"""Ridge and least squares: their fit, their proofs and their searches."""
