"""Moments, covariances, densities and distances of rows."""
