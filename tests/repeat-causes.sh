#!/usr/bin/env bash
# Runs `cargo test`. If that fails, it ends with each failure's cause, which the servers' logs would bury.
set -uo pipefail

log=$(mktemp)
trap 'rm -f "$log"' EXIT
"$@" | tee "$log" && exit
status=$?

awk '
  /^---- .* stdout ----$/ { print; left = 0; next }
  /^Error: |^thread .* panicked at / { left = 6 }
  /^([Ss]tack backtrace:|----- |note: run with|failures:)/ { left = 0 }
  left > 0 && NF { print substr($0, 1, 400); left-- }
' "$log"
exit "$status"
