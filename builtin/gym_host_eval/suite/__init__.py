"""`gym-host suite`: several benchmarks for several models, as one evaluation each."""
