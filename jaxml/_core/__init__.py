"""What the models share: input checks, rows, the solver loop, implicit gradients, linear algebra."""
