"""The front door. `X` passes it once, in this order:

1. `calls` sets the caller's modes and mesh aside, and picks the device;
2. `frames` lines up the columns of a data frame;
3. `arrays` makes them numbers;
4. `checks` has the shapes, the labels and the weights, and `settings` the other arguments;
5. `placement` puts the rows on the host or the device, and `validation` checks their values on the way.
"""
