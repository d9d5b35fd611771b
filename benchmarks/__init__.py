"""jaxml beside its peers, at equal work. `python -m benchmarks --help` lists the options."""
