"""Reproductions of the figures of Anwar et al., with tests of that paper's claims.

The figures keep the paper's numbers, and any run that has the data for one gets it. They use the
paper's two metrics. The targeted attack error (TAE) is the mean squared distance from an attacked
prediction to the attacker's target, and the ground truth error (GTE) is that to the true label.
"""
