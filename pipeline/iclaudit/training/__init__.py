"""Training, plain and adversarial."""
