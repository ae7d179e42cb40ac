"""Small published tables, for examples."""

import numpy as np


def wolf_dice() -> tuple[np.ndarray, np.ndarray]:
    """Rudolf Wolf's 20,000 throws of a die: Jaynes's two features `[6, 2]`, and the counts `[6]`.

    The features stand for a shifted centre of gravity, and for one axis being longer.
    """
    features = np.column_stack([np.arange(1, 7) - 3.5, [1, 1, -2, -2, 1, 1]])
    return features, np.array([3246, 3449, 2897, 2841, 3635, 3932])


def berkeley_admissions() -> np.ndarray:
    """Graduate applications to Berkeley in 1973 (Bickel, Hammel and O'Connell, 1975), `[6, 2, 2]`.

    The axes are department A to F, men and women, admitted and rejected.
    """
    men = [[512, 313], [353, 207], [120, 205], [138, 279], [53, 138], [22, 351]]
    women = [[89, 19], [17, 8], [202, 391], [131, 244], [94, 299], [24, 317]]
    return np.stack([men, women], axis=1)
