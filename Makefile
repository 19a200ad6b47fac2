CARGO ?= cargo
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo -E)
SCRIPTS := .ci/run tests/standin/rpms tests/terraform/roots/cluster/recorded $(addprefix tests/terraform/,quick lab examples) tests/tools tests/break-rules \
	$(addprefix tests/bench/,formation isolate tools) \
	tests/lab/lab $(wildcard packaging/build-* packaging/package/*.sh packaging/openrc/* coordinator/core/scripts/*.sh examples/*/*/*.sh \
	tests/terraform/*.sh tests/terraform/checks/*.sh tests/lab/*.sh tests/lab/*/*.sh tests/lab/image/usr/local/*bin/*)
SCRIPTS += tests/lab/try $(wildcard tests/lab/*/*/*.sh tests/lab/vm/image/usr/local/*bin/*)
# How many labs run at once: one for every two cores, up to three. With less, the servers that are up starve those that join.
LABS ?= $(shell cores=$$(nproc); echo $$((cores < 4 ? 1 : cores < 6 ? 2 : 3)))
# The programs and packages that the lab's machines get: those in MUSTER_BIN_DIR, or else a new `make dist`.
PROGRAMS := $(or $(MUSTER_BIN_DIR),$(CURDIR)/dist)
BUILD_PROGRAMS := $(if $(MUSTER_BIN_DIR),,dist)
WITH_LINT_TOOLS := tools=$$(tests/tools --lint) && PATH="$$PATH:$$tools/bin"

.PHONY: demo test test-all lint audit reference dist lab vm terraform interop postgres bench

## A coordinator and six agents on loopback. Needs no root and starts no Kubernetes.
demo:
	$(CARGO) build --workspace --locked
	$(TARGET_DIR)/debug/muster demo

## Everything that needs no root: units, the simulator, and the real programs on loopback.
test:
	$(CARGO) test --workspace --locked

## Every test there is, with the release build. It takes hours; `.ci/run` is the part that each change gets.
test-all:
	$(MAKE) lint test interop postgres terraform lab vm
	MUSTER_SIM_SEEDS=100..9000 $(CARGO) test --workspace --locked --test planner random
	MUSTER_BIN_DIR=$(PROGRAMS) MUSTER_FLEET=500 $(CARGO) test --workspace --locked --test e2e a_fleet_that_loses
	/usr/bin/python3 -m unittest discover tests/standin
	MUSTER_BIN_DIR=$(PROGRAMS) tests/terraform/examples
	tests/break-rules

## Formatting, clippy, rustdoc, shell scripts, links between Markdown files, and the rules in deny.toml.
lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets --test kubernetes --test vm --test interop --locked -- -D warnings
	shellcheck --external-sources --source-path=SCRIPTDIR $(SCRIPTS)
	tests/break-rules --check
	@# With --examples the dependencies have the same features as for clippy, and are not checked again.
	RUSTDOCFLAGS='-D warnings -A rustdoc::private-intra-doc-links' \
		$(CARGO) doc --workspace --lib --examples --no-deps --document-private-items --locked
	$(WITH_LINT_TOOLS) lychee --offline --include-fragments --no-progress --extensions md .
	$(WITH_LINT_TOOLS) cargo-deny --locked check bans licenses sources

## Known vulnerabilities in the dependencies. This downloads RustSec's database.
audit:
	$(WITH_LINT_TOOLS) cargo-deny --locked check advisories

## Rewrites docs/reference/commands.md and spec-keys.md. `make test` fails while they are out of date.
reference:
	MUSTER_UPDATE_REFERENCE=1 $(CARGO) test --workspace --locked --test e2e reference::

## The page in Chromium and its types, the metrics under promtool, grpcurl, standbys on PostgreSQL, and snapshots in SeaweedFS.
interop:
	tools=$$(tests/tools) && export PATH="$$PATH:$$tools/bin" && CONDA_PREFIX=$$tools/typescript tsc --project coordinator/page \
		&& $(CARGO) test --workspace --locked --test interop -- --show-output

## The loopback tests again, each with its store in PostgreSQL. They mostly wait for leases.
postgres:
	MUSTER_TEST_STORE=postgres $(CARGO) test --workspace --locked --test e2e -- --test-threads=6 --skip fuzz $(ONLY)

## Static programs, their .deb and .rpm packages, and SHA256SUMS, in dist/.
dist:
	CARGO=$(CARGO) packaging/build-static $(TARGET_DIR) dist
	packaging/build-packages dist

## Real Kubernetes on machines in namespaces. `make lab ONLY=six_machines` runs the tests with that in their name.
lab: $(BUILD_PROGRAMS)
	$(SUDO) tests/lab/lab build
	MUSTER_BIN_DIR=$(PROGRAMS) $(CARGO) test --workspace --locked --test kubernetes \
		$(if $(SUDO),--config 'target."cfg(all())".runner="$(SUDO)"') -- --test-threads=$(LABS) --show-output $(ONLY)

## Stock Debian 12 and 13 under QEMU become a cluster, reboot and lose power. Without KVM it is too slow for CI.
vm: $(BUILD_PROGRAMS)
	$(SUDO) tests/lab/lab build-vms
	MUSTER_BIN_DIR=$(PROGRAMS) MUSTER_LAB_MAX_SECONDS=$${MUSTER_LAB_MAX_SECONDS:-7200} $(CARGO) test --workspace --locked --test vm \
		$(if $(SUDO),--config 'target."cfg(all())".runner="$(SUDO)"') -- --test-threads=1 --nocapture $(ONLY)

## The Terraform modules: against the command line, and then through a cluster's life in the lab.
terraform: $(BUILD_PROGRAMS)
	$(SUDO) tests/lab/lab build
	MUSTER_BIN_DIR=$(PROGRAMS) tests/terraform/quick
	MUSTER_BIN_DIR=$(PROGRAMS) $(SUDO) tests/terraform/lab

## Each target beside its baseline, in some hours. `make bench ONLY=fleet` runs one part; docs/internals/performance.md lists them.
bench: dist
	$(SUDO) tests/lab/lab build
	tools=$$(tests/bench/tools) && MUSTER_BENCH_TOOLS=$$tools MUSTER_BIN_DIR=$(CURDIR)/dist $(CARGO) bench --package muster-tests --bench targets --locked \
		--config 'target."cfg(all())".runner="$(SUDO) $(CURDIR)/tests/bench/isolate"' -- $(ONLY)
