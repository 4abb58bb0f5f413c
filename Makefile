# `make test` and `make demo` set up .venv on their first run.
# To use an environment that has everything already, name its interpreter: make test PYTHON=python3

PYTHON = .venv/bin/python
# With a GPU, the release that the published figures come from. Its Triton comes with it.
TORCH = $(if $(shell command -v nvidia-smi),torch==2.11.0,torch==2.13.0)
INSTALL = .venv/bin/python -m pip install --quiet --no-compile --constraint constraints.txt
ready = $(if $(filter .venv/bin/python,$(PYTHON)),.venv/$(1))

# pip compiles nothing, so Python must keep the bytecode of the few modules that are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint pytest demo package

test: lint pytest

pytest: $(call ready,test)
	$(PYTHON) -m pytest -q -n auto --maxprocesses 16 --dist worksteal $(ARGS)

lint: $(call ready,test)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

demo: $(call ready,bench)
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m fusenorm.bench.demo $(CHECKPOINT) $(if $(STEPS),--steps $(STEPS)) \
		$(if $(PICTURE),--picture $(PICTURE))

package:
	.ci/package $(TORCH)

.venv/torch:
	python3 -m venv .venv
	$(INSTALL) $(TORCH)
	touch $@

.venv/bench: .venv/torch pyproject.toml constraints.txt
	$(INSTALL) --editable '.[bench]'
	touch $@

# A CPU build of PyTorch has no Triton, so the tests get the release that ran on the GPU.
# flashinfer-bench needs few of its dependencies to validate a Solution, and the test extra has those.
.venv/test: .venv/torch pyproject.toml constraints.txt
	.venv/bin/python -c 'import triton' 2>/dev/null || $(INSTALL) triton==3.6.0
	$(INSTALL) --editable '.[test]'
	$(INSTALL) --no-deps flashinfer-bench
	touch $@
