"""Densities on intervals and boxes: tables of quadrature nodes, and the checks on them."""
