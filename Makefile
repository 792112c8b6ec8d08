# ARGS goes to the program that a target runs, as in: make test ARGS="-k fetch"
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
TRITON_READY := .venv/.triton
PEERS_READY := .venv-peers/.installed

.PHONY: setup demo test test-long test-published test-emulated test-cluster test-peers test-preemption chaos lint docs site sweep sweep-sharded sweep-rules sweep-types sweep-streams sweep-interrupts zoo bench peers gpu-check

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# It is 900 MB, and only long tests use it, through its interpreter.
$(TRITON_READY): $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt triton
	touch $@

demo: $(READY)
	$(BIN)/python examples/train.py $(ARGS)

# Dozens of processes import the package, and each would compile it where Python writes no bytecode.
test: MARKS := not long
test-long: MARKS := long and not downloads
test-long: $(TRITON_READY)
test test-long: $(READY)
	$(BIN)/python -m compileall -q src examples tests
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "$(MARKS)" $(ARGS)

# Six models from the Hub, of which `make test-long` runs two.
test-published: $(READY)
	$(BIN)/python -m pytest tests/huggingface/test_published.py $(ARGS)

# Hosts are network namespaces, so it takes root, and Debian's iproute2, slurm-wlm and munge.
test-cluster: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[ray]"
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --timeout 400 -m "not restarts" tests/cluster $(ARGS)

# Regent's type checker beside that of spmd_types: their names, and random programs.
test-peers: $(PEERS_READY)
	PYTHONPATH=$(CURDIR)/src .venv-peers/bin/python -m tests.peers $(ARGS)

# Whole runs that Slurm and torchrun start four times each.
test-preemption: $(READY)
	$(BIN)/python -m pytest --timeout 400 tests/cluster/test_preempted.py $(ARGS)

# 100 faults across those hosts. `make test-cluster` runs a few.
chaos: $(READY)
	$(BIN)/python -m tests.cluster.chaos $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports
	$(BIN)/python -m tests.import_cycles

# Rewrites docs/reference.md. `make test` fails while that is out of date.
docs: $(READY)
	$(BIN)/python docs/make_reference.py

# The manual as a site. Any warning fails it, such as one of a broken link or anchor.
site: $(READY)
	rm -rf site
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs $(ARGS) . site

# Every entry of PyTorch's OpInfo database. `make test` runs a sample.
sweep: $(READY)
	$(BIN)/python -m tests.sweeps.opinfo $(ARGS)

# The same entries on sharded and partial tensors.
sweep-sharded: $(READY)
	$(BIN)/python -m tests.sweeps.sharded $(ARGS)

# Every option of every sharding rule, on simulated ranks.
sweep-rules: $(READY)
	$(BIN)/python -m tests.sweeps.rules $(ARGS)

# 70,000 random typed programs, each refused or right. `make test` runs a sample.
sweep-types: $(READY)
	$(BIN)/python -m tests.sweeps.types $(ARGS)

# Random programs of streams, borrows and meshes, with injected errors. `make test` runs a sample.
sweep-streams: $(READY)
	$(BIN)/python -m tests.sweeps.streams $(ARGS)

# 1,000 real interrupts of training steps. `make test` runs a sample.
sweep-interrupts: $(READY)
	$(BIN)/python -m tests.sweeps.interrupts $(ARGS)

# Stock Transformers and Diffusers models against one process. `make test-long` runs a sample.
zoo: $(READY)
	$(BIN)/python -m tests.zoo $(ARGS)

# Start-up is timed with bytecode in place, as pip leaves it, even where Python writes none.
bench: $(READY)
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks $(ARGS)

# Optional. Without it the benchmark reports Monarch, Ray and spmd_types as not measured.
peers: $(PEERS_READY)

$(PEERS_READY): benchmarks/peers.txt constraints.txt
	test -x .venv-peers/bin/pip || $(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --constraint constraints.txt -r benchmarks/peers.txt
	touch $@

# Installs nothing: $(PYTHON) must have a CUDA build of torch, Regent's dependencies and pytest.
gpu-check:
	PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m tests.gpu.check $(ARGS)

# The same tests on emulated GPUs, which are slower.
test-emulated: $(READY)
	$(BIN)/python -m compileall -q src tests
	$(BIN)/python -m tests.gpu.check --emulate 4 --seconds 1200 $(ARGS) || { cat gpu-check.txt; false; }
