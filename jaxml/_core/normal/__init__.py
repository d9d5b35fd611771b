"""What Gaussian models share: moments, densities, and the fit of one Gaussian per class."""
