"""The driver, and the numerical methods that it runs. Nothing here knows a model."""
