"""What linear models share: the cost of linear scores, its curvature, and the fit."""
