#!/usr/bin/env bash
# Puts each bug into the source in turn, and fails unless the given command then names a failing seed.
set -euo pipefail
cd "$(dirname "$0")/../.."

for bug in tests/bugs/*.patch; do
  git apply "$bug"
  trap 'git apply --reverse "$bug"' EXIT
  output=$("$@" 2>&1) || true
  git apply --reverse "$bug"
  trap - EXIT

  if ! seed=$(grep --max-count=1 '^seed [0-9]* fails: ' <<<"$output"); then
    echo "$output"
    echo "$bug was not caught."
    exit 1
  fi
  echo "$(basename "$bug" .patch): $seed"
done
