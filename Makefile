export PATH := $(CURDIR)/target/provided/qemu/bin:$(PATH):$(HOME)/.cargo/bin:$(CURDIR)/target/provided/netperf/usr/bin
export CARGO_TARGET_DIR := $(CURDIR)/target

hookbench := $(CURDIR)/target/release/hookbench
as_root := $(CURDIR)/scripts/as-root
python := target/provided/python/bin
LINUX ?= target/provided/linux/usr/src/linux-source-6.12.tar.xz
LINUX_7_3 ?= target/provided/linux-7.3/usr/src/linux-source-7.3.tar.xz

.PHONY: run check offline-tests test build lint deb bench results native-results experiments kernels
.NOTPARALLEL:

# A terminal gets the short form by itself, and a log has to ask for it.
run: build
	$(as_root) $(hookbench) run --traffic tcp-stream,xsk $(if $(MAKE_TERMOUT),,--format mail)

build:
	scripts/setup run
	cargo build --release --locked

# .config/nextest.toml says which tests each profile has.
nextest := cargo nextest run --release --frozen --workspace
nextest_as_root := $(nextest) --config 'target."cfg(unix)".runner = ["$(as_root)"]'
# Without Python's bytecode cache, each notebook would compile pandas and matplotlib again.
notebook_tests := PYTHONDONTWRITEBYTECODE= PATH="$(CURDIR)/target/release:$(CURDIR)/$(python):$$PATH" \
	pytest -q -n auto -p no:cacheprovider notebooks

# $(call beside,NAME,ONE,OTHER) runs both commands at once. The output of ONE comes last, from target/NAME.log.
beside = $(2) >target/$(1).log 2>&1 & one=$$!; $(3); status=$$?; wait $$one || status=1; cat target/$(1).log; exit $$status

# All that needs no kernel, no root and no download.
check: lint offline-tests

offline-tests:
	$(call beside,notebooks,$(notebook_tests),$(nextest) -P offline)

# What the tests need is fetched while they build. The serial ones mostly wait, so other work fills the gaps.
test:
	scripts/setup run
	cargo fetch --locked --quiet
	scripts/setup test & setup=$$!; cargo test --release --frozen --workspace --no-run; status=$$?; wait $$setup && exit $$status
	$(MAKE) offline-tests
	$(nextest_as_root) -P alone
	$(call beside,spare-time,{ nice -n 19 $(MAKE) lint && nice -n 19 $(nextest_as_root) -P guest; },$(nextest_as_root) -P serial)
	$(nextest_as_root) -P root
	scripts/make-deb
	$(as_root) scripts/test-deb

lint:
	@test -x $(python)/ruff || { echo "the Python tools are missing: run scripts/setup check" >&2; exit 1; }
	cargo fmt --all --check
	rustfmt --check --edition 2024 fuzz/main.rs
	cargo clippy --release --frozen --workspace --all-targets --all-features -- -D warnings
	cargo test --release --frozen --workspace --doc
	$(python)/ruff check --no-cache
	$(python)/ruff format --no-cache --check
	$(python)/mypy --strict --cache-dir target/mypy notebooks/hookbench_results.py bench

deb: build
	scripts/make-deb

bench: build
	$(as_root) bench/bench.py $(BENCH)

results: native-results experiments

measure := cd results && $(as_root) $(hookbench)
copy := run --hooks xdpgeneric,xdpgeneric-nolinear
native-results: build
	$(measure) $(copy) --size 256,512,1024,1514 --cache hot,cold --duration 50s -o linearization.json.gz
	$(measure) $(copy) --size 256,1514 --cache hot,cold --profile --duration 40s -o copy-parts.json.gz
	$(measure) $(copy) --mtu 3000,4000,9000,14000 --cache hot,cold --duration 40s -o large-skbs.json.gz
	$(measure) $(copy) --cache remote --duration 40s -o remote.json.gz
	$(measure) run --hooks xdpgeneric,cls_bpf --program parse,payload --offloads wire,gro,tso --duration 40s -o hooks.json.gz
	clang -target bpf -O2 -g -I/usr/include/$$(uname -m)-linux-gnu -c examples/router.c -o target/router.o
	$(measure) run --program ../target/router.o --forward --offloads wire,gro --duration 20s -o forwarding.json.gz
	$(measure) tx --profile --duration 20s -o tx.json.gz
	$(measure) run --link tap --program drop,redirect --duration 20s -o tap.json.gz

kernel := $(hookbench) kernel --source $(LINUX)
kernels: build
	scripts/setup kernel
	mkdir -p target/kernels
	$(kernel) --patch kernel/xdpgeneric-linearize-knob.patch -o target/kernels/knob
	$(kernel) -o target/kernels/stock
	$(kernel) --patch kernel/xdpgeneric-headroom-192.patch -o target/kernels/headroom
	$(kernel) --patch kernel/xsk-skip-validation.patch -o target/kernels/skip-validation
	$(kernel) --patch kernel/xsk-generic-xmit-batch.patch -o target/kernels/batch
	$(hookbench) kernel --source $(LINUX_7_3) --patch kernel/xsk-generic-xmit-batch-7.3.patch -o target/kernels/batch-7.3

vm := cd results && $(hookbench) vm --clock instructions
k := --kernel ../target/kernels
nolinear := run --hooks xdpgeneric,xdpgeneric-nolinear --traffic tcp-stream,xsk --rounds 5 --nolinear
headroom := run --hooks xdpgeneric,cls_bpf --traffic udp-stream --profile
experiments: kernels
	$(vm) $(k)/knob -o knob.json.gz -- $(nolinear) knob
	$(vm) $(k)/knob -o knob-prelinearized.json.gz -- $(nolinear) prelinearized
	$(vm) $(k)/stock $(k)/skip-validation -o skip-validation.json.gz -- tx --modes xsk-copy,udp,packet --rounds 5
	$(vm) $(k)/stock $(k)/skip-validation --boots 1 -o skip-validation-objections.json.gz -- \
		tx --modes xsk-copy --size 64,9000 --scatter-gather off --checksum software --rounds 5
	$(vm) $(k)/stock $(k)/headroom --nic igb -o headroom-igb.json.gz -- $(headroom)
	$(vm) $(k)/stock $(k)/headroom -o headroom-veth.json.gz -- $(headroom)
	$(vm) $(k)/batch -o batch.json.gz -- tx --modes xsk-copy,xsk-batch --count 100000
	$(vm) $(k)/knob --nic igb,e1000e,virtio-net,vmxnet3 -o drivers.json.gz -- \
		run --hooks xdpgeneric,xdpgeneric-nolinear --traffic udp-stream --size 128,1514 --rounds 5
	$(vm) $(k)/batch-7.3 --nic igb -o zero-copy.json.gz -- tx --modes xsk-copy,xsk-batch,xsk-zerocopy --count 100000
