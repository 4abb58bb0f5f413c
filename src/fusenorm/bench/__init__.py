"""Timing, example models and the demo. None of it is public API.

A suite (`suites`) is a list of cases and a function that measures one. `run` compiles for all of them in many processes
(`warming`), and then times one case at a time (`turns`, `timing`) for each contender. In both, the `workers` share the
GPU by `lending`. `results` is the stored form, which `tables` and `plots` show. `example`, `inputs` and `zoo` build
models with random weights, as the tests do too.
"""
