#!/usr/bin/env bash
# Fuzzes each named parser in turn for so many seconds, and stops at the first finding.
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=$1
shift
target=${CARGO_TARGET_DIR:-target}

RUSTC_WORKSPACE_WRAPPER=$PWD/tests/fuzz/instrument.sh \
  cargo build --workspace --locked --features outbox-parsers/fuzz --example fuzz

for parser in "$@"; do
  corpus=$target/fuzz/$parser
  mkdir -p "$corpus"
  echo "Fuzzing $parser for $seconds s."
  PARSER=$parser CORPUS=$corpus "$target/debug/examples/fuzz" "$corpus" -artifact_prefix="$corpus-" \
    -max_total_time="$seconds" -max_len=4096 -timeout=30 -verbosity=0 -print_funcs=0 -print_final_stats=1
done
