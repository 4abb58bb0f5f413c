"""The interfaces of five other projects, as adapters over fusenorm's operations. See docs/migration.md.

Each file keeps one project's function names and signatures. It checks the arguments in that project's terms, and passes
views of them to an operation. `bench/contracts.py` has each function in eager PyTorch, which the tests compare with.
"""
