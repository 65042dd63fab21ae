# List the recipes
default:
    @just --list

# Run three members on this machine
dev *args:
    cargo run --release -- dev {{args}}

# Run every test that needs no other program
test *args:
    cargo test {{args}}

# Check formatting, clippy's lints, the scripts, the console and the licences
lint: lint-text lint-fuzz
    cargo clippy --workspace --all-targets -- -D warnings
    @# --all-targets leaves out what runs only when named.
    cargo clippy --workspace --test interop --test upgrade --bench discovery -- -D warnings
    cargo clippy --package quorate --no-default-features -- -D warnings
    cargo clippy --package quorate --no-default-features --features member -- -D warnings

# The part of that for the fuzz targets, which are outside the workspace
lint-fuzz *args:
    cargo clippy --manifest-path fuzz/Cargo.toml --no-default-features {{args}} -- -D warnings

# The part which compiles nothing
lint-text:
    cargo fmt --all --check
    cargo fmt --manifest-path fuzz/Cargo.toml --check
    shellcheck .ci/run .ci/rustc packaging/p* $(grep -l '^#!.*bash' scripts/*)
    ruff check benches scripts tests
    ruff format --check benches scripts tests
    mypy --strict benches scripts
    scripts/lint-console
    python3 -B -m doctest scripts/licences.py
    python3 scripts/licences.py

# Build a Debian package
deb:
    cargo build --release --bin quorate
    scripts/deb "${CARGO_TARGET_DIR:-target}/release/quorate"

# Install from git and from the packaged crates, and embed from a crate outside the workspace
packages *args:
    scripts/check-packages {{args}}

# Run the simulator; `just sim coverage` lists the lines that a sweep never reaches
sim command="help" *args:
    {{ if command == "coverage" { "scripts/sim-coverage" } else { "cargo run --profile simulator -p quorate-sim -- " + command } }} {{args}}

# Run a range of seeds, such as 0..20000, in a profile-guided build that is twice as fast
sweep seeds *args:
    scripts/sim-sweep run --seeds {{seeds}} {{args}}

# Run fresh seeds until stopped, and keep each failure in target/soak
soak *args:
    cargo run --profile simulator -p quorate-sim -- soak {{args}}

# Plant known bugs in a copy of the sources, and see the simulator catch each
mutants *args:
    scripts/mutants {{args}}

# Draw mechanical mutants, and report how many the sweep kills, how many other tests kill, and which survive
mutation-score *args:
    python3 -B scripts/mutation_score.py {{args}}

# Install real etcd, ZooKeeper, Consul and their clients, and test against them; QUORATE_SEED picks the random requests
interop *args:
    scripts/install-peers
    cargo test --test interop {{args}}

# Build the last release, and roll three members from it to this build under load
upgrade:
    QUORATE_RELEASED=$(scripts/build-release) cargo test --test upgrade -- --nocapture

# Run the benchmarks of the core
bench *args:
    cargo bench {{args}}

# Measure real etcd and Quorate in turn, and print the table
bench-etcd *args:
    cargo build --release --bin quorate
    python3 benches/versus.py --peers "$(scripts/install-peers etcd kubernetes)" {{args}}

# Measure real ZooKeeper and Quorate in turn, and print the table
bench-zookeeper *args:
    cargo build --release --bin quorate
    python3 benches/zookeeper.py --zookeeper "$(scripts/install-peers zookeeper)/zookeeper" {{args}}

# Measure real Consul and Quorate in turn, and print the table
bench-consul *args:
    cargo build --release --bin quorate
    python3 benches/consul.py --consul "$(scripts/install-peers consul)/consul" {{args}}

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
