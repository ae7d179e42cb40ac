"""One loop and one stopping rule, with the methods that supply its steps."""
