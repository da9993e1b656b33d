#!/usr/bin/env bash
# Fuzzes each named parser in turn for so many seconds, and stops at the first finding.
set -euo pipefail
cd "$(dirname "$0")"
seconds=$1
shift

export PATH="$PWD/target/tools/bin:$PATH"
command -v cargo-fuzz >/dev/null ||
  cargo install cargo-fuzz --version 0.13.1 --locked --debug --root target/tools
# The versions that ship are the ones to fuzz.
cp ../Cargo.lock .

for parser in "$@"; do
  mkdir -p "corpus/$parser"
  # The sanitizers need nightly Rust, and we have no unsafe code for them to check.
  PARSER=$parser CORPUS=corpus/$parser cargo fuzz run --fuzz-dir . --sanitizer none --codegen-units 16 \
    parsers "corpus/$parser" -- -max_total_time="$seconds" -timeout=10 -verbosity=0 -print_final_stats=1
done
