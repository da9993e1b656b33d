# docs/development.md describes these targets.

# Tests at a time. Each runs servers of its own, and mostly waits for them.
THREADS ?= 6
# Only the tests whose names hold this text.
FILTER ?=

TARGET := $(or $(CARGO_TARGET_DIR),target)
DEV := $(TARGET)/debug/outbox-dev
# The whole workspace, but for `check`: cargo picks other features for one package, and builds everything again.
CARGO_FLAGS := --workspace --locked
TEST := tests/repeat-causes.sh cargo test $(CARGO_FLAGS) --no-fail-fast
TEST_ARGS = -- --test-threads=$(THREADS) $(FILTER)
SITE := docs/site/build.sh $(abspath $(TARGET))/site $(DEV) tool mdbook
CHECK_LINKS := $(DEV) tool lychee --offline --include-fragments --no-progress
BUILD_PACKAGES := g++ make pkg-config libssl-dev zlib1g-dev libcurl4-openssl-dev

.PHONY: check test test-long test-local test-cluster test-install bench torture simulate deliberate-bugs fuzz
.PHONY: format-check lint docs generate fixture demo build optimised-relay build-packages
.NOTPARALLEL:

# The crates that do no I/O. They need no server, librdkafka or OpenSSL.
PURE := $(addprefix --package outbox-,crds model records debezium schemas engine simulator)
SIMULATE := cargo test --locked $(PURE) --lib --

check:
	SEEDS=300 cargo test --locked $(PURE)

test: format-check lint test-local test-cluster

test-long: export OUTBOX_TEST_LONG = 1
test-long: export OUTBOX_TEST_POSTGRES = 14,15,16,17,18
test-long: optimised-relay test
	$(TEST) --test patroni --test examples $(TEST_ARGS)
	$(TEST) --test relay $(TEST_ARGS) --ignored
	@# The node has no route out, so these come first.
	$(DEV) tool argocd version --client --short
	$(DEV) tool go build -C tests/kstatus -o $(abspath $(TARGET))/debug/kstatus
	$(DEV) build-last-release
	$(DEV) node $(TEST) --test cluster $(TEST_ARGS) --ignored

test-local: build
	$(TEST) $(TEST_ARGS)

test-cluster: build
	@if $(DEV) can-run-pods; then \
	  $(DEV) node $(TEST) --test cluster $(TEST_ARGS); \
	else \
	  echo "These tests were left out:"; \
	  $(TEST) --quiet --test cluster -- --list $(FILTER) && [ "$$CI" != true ]; \
	fi

# The last commit as a user installs it: the relay alone, the plugin, then the chart with the image.
test-install: export OUTBOX_TEST_PACKAGE = $(abspath $(TARGET))/package
test-install: build
	$(DEV) package $$OUTBOX_TEST_PACKAGE
	$(TEST) --test relay -- --test-threads=$(THREADS) delivery::
	$(DEV) node $(TEST) --test cluster -- --test-threads=$(THREADS) delivery:: plugin::

# Rewrites the figures of docs/performance.md and the pages that it links to. Nothing else should run meanwhile.
bench: build-packages
	cargo bench $(CARGO_FLAGS) --bench decode
	cargo build $(CARGO_FLAGS) --release
	$(TARGET)/release/outbox-bench
	$(TARGET)/release/outbox-dev node $(TARGET)/release/outbox-bench operator

# Takes SEED, FAULTS and GUARANTEE. docs/torture.md publishes the table that it prints.
torture: build-packages
	cargo build $(CARGO_FLAGS)
	@$(TARGET)/debug/outbox-torture $(SEED:%=--seed %) $(FAULTS:%=--faults %) $(GUARANTEE:%=--guarantee %)

# docs/testing.md describes these three. The simulator takes SEED or SEEDS.
simulate:
	$(SIMULATE) --nocapture the_promises

deliberate-bugs:
	tests/bugs/run.sh $(SIMULATE) the_promises

PARSERS ?= frames pgoutput rows uris templates mappings connectors
FUZZ_SECONDS ?= 150
fuzz: build-packages
	tests/fuzz/run.sh $(FUZZ_SECONDS) $(PARSERS)

format-check:
	cargo fmt --all --check

# Clippy has the processors while the servers download. --all-targets omits what is `test = false`.
lint: build
	$(DEV) install & \
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings && \
	cargo clippy $(CARGO_FLAGS) --test '*' -- -D warnings; \
	clippy=$$?; wait $$! && exit $$clippy
	cargo check --locked --package outbox-engine
	tree=$$(cargo tree --locked $(PURE) --prefix none) && ! echo "$$tree" | grep -E '^(rdkafka|tokio-postgres|openssl|mio)'
	git apply --check tests/bugs/*.patch
	$(DEV) tool shellcheck .ci/run $$(git ls-files '*.sh')
	$(DEV) tool ruff check --no-cache
	$(DEV) tool lua-language-server --check=$(CURDIR)/deploy/gitops/argocd --checklevel=Hint
	$(DEV) tool helm lint --strict charts/outbox-operator
	$(DEV) tool actionlint
	$(DEV) tool cargo-deny --locked check licenses bans sources
	$(DEV) npm run lint
	$(DEV) lint-examples
	$(SITE)
	$(CHECK_LINKS) $$(git ls-files '*.md' ':!crds/tests')
	$(CHECK_LINKS) --exclude-path=404.html $(TARGET)/site

# The manual as a site, in target/site. Takes SOURCE_URL.
docs: build-packages
	cargo build $(CARGO_FLAGS)
	$(SITE)

# The chart is made from the CRDs, so the order matters.
generate: build-packages
	OUTBOX_GENERATE=1 $(TEST) --test generated
	OUTBOX_GENERATE=1 $(TEST) --test packaging generated

# Writes the upgrade fixture of this version.
fixture: export OUTBOX_FIXTURE = 1
fixture: build
	$(TEST) --test relay --test packaging -- upgrade::
	$(DEV) node $(TEST) --test cluster -- upgrade::

demo: build-packages
	cargo build $(CARGO_FLAGS)
	@$(DEV) demo

build: build-packages
	cargo build $(CARGO_FLAGS) --all-targets

# The long tests of limits run the build that users run.
optimised-relay: build-packages
	cargo build $(CARGO_FLAGS) --release --bin outbox-relay

build-packages:
	@if command -v c++ >/dev/null && pkg-config --exists openssl zlib libcurl 2>/dev/null; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	  apt-get update; \
	  DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $(BUILD_PACKAGES); \
	else \
	  echo "The build needs a C++ compiler, pkg-config, and the headers of OpenSSL, zlib and libcurl."; \
	  echo "On Debian or Ubuntu: sudo apt-get install $(BUILD_PACKAGES)"; \
	  exit 1; \
	fi
