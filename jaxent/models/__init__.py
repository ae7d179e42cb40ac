"""Models: each gives a log-partition function, which is all that a solver needs."""
