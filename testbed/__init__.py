"""Models and real processes for the tests and the benchmarks. Not part of the package."""
