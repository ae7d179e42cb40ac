"""One loop and one stopping rule, for any model. Everything here is in float64."""
