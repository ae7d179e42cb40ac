"""The front door to the solvers: results, errors and derivatives."""
