"""Timing, example models and the demo. None of it is public API.

A suite (`suites`) is a list of cases and a function that measures one. `run` compiles for all of them in many processes
(`workers`), and then times one case at a time (`turns`, `timing`) for each contender. `results` is the stored form,
which `tables` and `plots` show. `example`, `inputs` and `zoo` build models with random weights, as the tests do too.
"""
