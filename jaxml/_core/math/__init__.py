"""Products, factorisations and quantiles."""
