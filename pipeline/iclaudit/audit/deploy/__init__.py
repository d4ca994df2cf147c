"""The estimators that users deploy, `Retrieve` and `Vote`, around a model of any family."""
