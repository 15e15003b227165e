"""`gym-host report`: benchmarks by models. `data` computes it, and the other modules render it."""
