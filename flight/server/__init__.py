"""One call of `fit` on the server: checks, the round loop and the result. Not public."""
