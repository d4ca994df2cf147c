"""A learner's risk under distribution shift, above all its worst case in a Wasserstein-2 ball.

The set-up follows Zhang, "Provable Adversarial Robustness in In-Context Learning". A task is a
weight vector that labels a prompt's rows, and risk is the mean squared error at the query. The
nominal distribution is the unshifted one, at the centre of the ball. Every Gaussian is written as
`mean + factor @ z`, where z is a standard normal vector, called the latent.
"""
