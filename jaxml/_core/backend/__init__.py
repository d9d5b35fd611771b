"""Where code runs. Only this package, `Rows` and the checks of the arguments know whether that is NumPy or JAX."""
