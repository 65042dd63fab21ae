# List the recipes
default:
    @just --list

# Run three members on this machine
dev *args:
    cargo run --release -- dev {{args}}

# Run every test that needs no other program
test *args:
    cargo test {{args}}

# Check formatting, clippy's lints and the scripts
lint: lint-text
    cargo clippy --workspace --all-targets -- -D warnings
    @# --all-targets leaves out what runs only when named.
    cargo clippy --workspace --test interop --bench discovery -- -D warnings

# The part of that which compiles nothing
lint-text:
    cargo fmt --all --check
    shellcheck .ci/run .ci/rustc scripts/*
    ruff check benches tests
    ruff format --check benches tests
    mypy --strict benches

# Run the simulator
sim *args:
    cargo run --release -p quorate-sim -- {{args}}

# Plant known bugs in a copy of the sources, and see the simulator catch each
mutants *args:
    scripts/mutants {{args}}

# Install real etcd, ZooKeeper and their clients, and test against them; QUORATE_SEED picks the random requests
interop *args:
    scripts/install-peers
    cargo test --test interop {{args}}

# Run the benchmarks of the core
bench *args:
    cargo bench {{args}}

# Measure real etcd and Quorate in turn, and print the table
bench-etcd *args:
    cargo build --release --bin quorate
    python3 benches/versus.py --etcd "$(scripts/install-peers etcd)/etcd" {{args}}

# Measure real ZooKeeper and Quorate in turn, and print the table
bench-zookeeper *args:
    cargo build --release --bin quorate
    python3 benches/zookeeper.py --zookeeper "$(scripts/install-peers zookeeper)/zookeeper" {{args}}

# Measure how changes reach subscribers, and how clients spread
bench-discovery:
    cargo bench --bench discovery

# Measure growth, background work and overload
bench-scale *args:
    cargo build --release --bin quorate
    python3 benches/scale.py {{args}}

# Measure how fast the scheduler places instances
bench-placement:
    cargo build --release --bin quorate
    python3 benches/placement.py
