"""What linear classifiers share: the cost of linear scores, its curvature, and the fit."""
