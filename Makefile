# Every target makes its own environment in .venv. To use one that exists, pass PYTHON=python3.
PYTHON = .venv/bin/python
ENVIRONMENT = $(if $(filter .venv/bin/python,$(PYTHON)),.venv/ready)
BASE_PYTHON = $(or $(shell command -v python$(file <.python-version)),python3)
CUPY = cuda13
PYTEST = $(PYTHON) -m pytest --numprocesses logical --maxprocesses 6 --dist loadgroup

.PHONY: demo test lint bench test-openmpi test-rllib test-verl bench-rllib bench-verl test-gpu

demo: $(ENVIRONMENT)
	$(PYTHON) -m conduit_hpc.launch configs/dqn_cartpole.yaml

test: $(ENVIRONMENT)
	$(PYTEST)

# Debian's openmpi-bin. Tests of several nodes need MPICH, and are skipped.
test-openmpi: $(ENVIRONMENT)
	MPI4PY_MPIABI=openmpi MPIEXEC=mpiexec.openmpi $(PYTEST)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

bench: $(ENVIRONMENT)
	$(PYTHON) -m perf

# RLlib pins other versions of some packages, which are laid over the environment. verl needs an older Python.
# Shutting Ray off from the network takes root.
VERL_PYTHON = $(CURDIR)/.peers/verl/bin/python
with-rllib = PYTHONPATH=$(CURDIR)/.peers/rllib bash tests/integrations/loopback.sh $(PYTHON)
with-verl = bash tests/integrations/loopback.sh $(VERL_PYTHON)

test-rllib: .peers/rllib/ready
	$(with-rllib) -m pytest tests/integrations/test_rllib.py tests/table/test_table_record.py

test-verl: .peers/verl/ready
	$(with-verl) -m pytest tests/integrations/test_verl.py
	$(VERL_PYTHON) -m pytest tests/job/test_job_agents.py -k grpos

bench-rllib bench-verl: bench-%: .peers/%/ready
	$(with-$*) -m perf.$*

.peers/rllib/ready: tests/integrations/rllib.txt $(ENVIRONMENT)
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --target $(@D) --requirement $<
	touch $@

.peers/verl/ready: tests/integrations/verl.txt pyproject.toml setup.py constraints.txt
	python3.11 -m venv --clear $(@D)
	$(VERL_PYTHON) -m pip install --quiet --constraint constraints.txt --editable ".[mpich,dev]"
	$(VERL_PYTHON) -m pip install --quiet --no-deps --requirement $<
	touch $@

test-gpu: $(if $(ENVIRONMENT),.venv/ready-$(CUPY))
	$(PYTEST) --device cuda tests/job tests/memory tests/table tests/integrations/test_sb3*.py tests/integrations/test_torchrl*.py
	$(PYTHON) -m perf gpu

.venv/bin/python:
	$(BASE_PYTHON) -m venv .venv

.venv/ready: pyproject.toml setup.py constraints.txt | .venv/bin/python
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --editable ".[mpich,dev,sb3,torchrl]"
	touch $@

.venv/ready-$(CUPY): .venv/ready
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --editable ".[$(CUPY)]"
	touch $@
