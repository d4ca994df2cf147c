"""Black-box models: a user's estimators, functions and servers, which an audit can only run."""
