"""Robustness certificates: proofs that no allowed edit moves a prediction outside a range."""
