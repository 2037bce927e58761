PYTHON ?= python3
BIN := .venv/bin
WHEELS ?= $(HOME)/.cache/fogorch/wheels
RESNET := $(HOME)/.cache/fogorch/resnet-50.onnx
TRACES ?= ../shared/data/traces
PACKAGES := busybox-static chromium docker-registry docker.io g++ iproute2 iptables mosquitto openvswitch-switch \
	podman postgresql python3-dev python3-venv systemd
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive

.PHONY: demo wheel test test-live test-virtual test-systemd test-deps lint docs bench protos surface reference sample isotree compose nomad flower resnet model

demo: .venv/.run
	$(BIN)/fogorch demo

wheel: | $(BIN)/python
	rm -rf dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

# Live tests mostly wait, so those on virtual time run beside them, on what is left of the cores.
test: .venv/.dev
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/python -m compileall -q fogorch node_agent controller sdn sim
	@export FOGORCH_TEST_SKIPS="$(CURDIR)/.venv/skips.log"; : >"$$FOGORCH_TEST_SKIPS"; \
		$(MAKE) --no-print-directory --keep-going -j2 test-live test-virtual; status=$$?; \
		cat .venv/virtual.log; $(BIN)/python -m tests.support.skips; exit $$status
endif

test-live: .venv/.dev
	$(BIN)/pytest -m "live and not kills" -n 2 --dist loadfile --no-loadscope-reorder
	$(BIN)/pytest -m kills

test-virtual: .venv/.dev
	nice -n 19 $(BIN)/pytest -q -m "not live" -n auto --dist worksteal >.venv/virtual.log 2>&1

test-systemd: .venv/.dev
	$(BIN)/pytest -m systemd tests/systemd -v $(ARGS)

# All that the tests would skip without, on Debian.
test-deps:
	$(AS_ROOT) apt-get update -qq
	$(AS_ROOT) apt-get install -y -qq $(PACKAGES) >/dev/null
	$(MAKE) --no-print-directory --keep-going -j2 isotree flower compose

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev .venv/mermaid.min.js
	$(BIN)/mkdocs build --strict

# The site carries its own copy of Mermaid, so that its diagrams need no CDN.
.venv/mermaid.min.js: | $(BIN)/python
	@command -v npm >/dev/null || { echo "Mermaid, which draws the diagrams, comes from npm: install npm"; exit 1; }
	cd .venv && archive=$$(npm pack --silent mermaid@11.12) && \
		tar -xzf $$archive --strip-components=2 package/dist/mermaid.min.js && rm $$archive

bench: .venv/.dev
	@test -f benchmarks/$(NAME).py || { echo "usage: make bench NAME=x, where x is one of:" \
		$(basename $(notdir $(wildcard benchmarks/[a-z]*.py))); exit 2; }
	@$(BIN)/python -m benchmarks.$(NAME) $(ARGS)

protos: .venv/.dev
	$(BIN)/python -m grpc_tools.protoc -I protos -o fogorch/codec/wire.binpb $(sort $(wildcard protos/fogorch/v1/*.proto))

surface: .venv/.dev
	$(BIN)/python -m tests.support.surface

reference: .venv/.dev
	$(BIN)/python -m tests.support.reference

sample: .venv/.dev
	$(BIN)/python -m tests.support.samples

model: .venv/.run
	$(BIN)/fogorch replay train $(TRACES)/bitbrains/rnd-2013-8-14d $(TRACES)/materna $(TRACES)/borg2019/[0-9]* \
		--out fogorch/learning/estimator/starting.npz

# isotree comes only as source. These settings halve the time to compile it, and make its wheel safe to keep.
isotree: .venv/.dev
	ls $(WHEELS)/isotree-*.whl >/dev/null 2>&1 || NO_LONG_DOUBLE=1 DONT_SET_MARCH=1 CFLAGS=-g0 CXXFLAGS=-g0 \
		$(BIN)/pip wheel --quiet --no-deps --wheel-dir $(WHEELS) isotree
	$(BIN)/pip install --quiet --find-links $(WHEELS) --only-binary isotree isotree pandas

# Docker's own Compose, which the tests compare ours with. This needs micromamba.
compose: .venv/compose/bin/docker-compose

.venv/compose/bin/docker-compose: | $(BIN)/python
	@command -v micromamba >/dev/null || { echo "Docker's Compose comes from conda-forge: install micromamba"; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/compose --channel conda-forge docker-compose=5.5

# For `make bench NAME=peers`. This needs micromamba too.
nomad: .venv/nomad/bin/nomad

.venv/nomad/bin/nomad: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/nomad --channel conda-forge nomad

# Flower holds several of our dependencies back, so it gets an environment of its own, with fogorch in it too.
flower: .venv/flower/bin/flwr

.venv/flower/bin/flwr: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv .venv/flower
	.venv/flower/bin/pip install --quiet --editable . 'flwr==1.42.*'
	touch $@

# For the benchmarks `cache` and `serving`. It downloads 100 MB of weights.
resnet: $(RESNET)

$(RESNET): | .venv/.dev
	$(BIN)/pip install --quiet transformers
	mkdir -p $(@D)
	$(BIN)/python -m benchmarks._resnet $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.run
