name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install Rust
        run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      # The cluster tests need root for their Pods.
      - name: make test
        run: sudo env "PATH=$PATH" "CARGO_HOME=$HOME/.cargo" "RUSTUP_HOME=$HOME/.rustup" .ci/run

  package:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the chart and the image
        run: |
          version="${GITHUB_REF_NAME#v}"
          helm package charts/outbox-operator --destination dist
          if [ ! -f "dist/outbox-operator-$version.tgz" ]; then
            echo "The tag says $version. Set that version in Cargo.toml and Chart.yaml, and tag again."
            exit 1
          fi
          docker build --file deploy/Dockerfile --tag "outbox-operator:$version" .
          docker save --output "dist/outbox-operator-$version-image.tar" "outbox-operator:$version"
      - uses: actions/upload-artifact@v4
        with:
          name: outbox-operator-${{ github.ref_name }}
          path: dist
