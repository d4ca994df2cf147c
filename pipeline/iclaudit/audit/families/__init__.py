"""The families of models, each with its own model, searches and proofs.

No family imports another. What several of them need is in `common`, and `adapters` picks the family
for a model that the user names.
"""
