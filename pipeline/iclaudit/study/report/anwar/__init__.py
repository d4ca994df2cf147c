"""The figures of Anwar et al., under their numbers, from any run that has the data for them."""
