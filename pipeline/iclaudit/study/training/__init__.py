"""Standard, adversarial and distributionally robust training of in-context learners."""
