"""A user's own estimators and functions, which an audit can only fit and run."""
