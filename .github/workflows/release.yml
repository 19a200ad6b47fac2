# Publishes a release for each tag such as v1.2.3, which must be the version in Cargo.toml.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {architecture: arm64, runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install the tools
        run: |
          sudo apt-get update
          sudo apt-get install --yes musl-tools rpm
          rustup toolchain install
          rustup target add "$TARGET"
      - run: make dist
      - name: Try the programs
        run: |
          test "$(dist/muster --version)" = "muster ${GITHUB_REF_NAME#v}"
          timeout 60 dist/muster demo
      # A release's files share one folder, and user-data downloads the programs by their plain names.
      - name: Pack the programs
        run: |
          mkdir release
          cp dist/*.deb dist/*.rpm release
          tar -C dist --owner=0 --group=0 -czf "release/muster-${GITHUB_REF_NAME#v}-linux-$ARCHITECTURE.tar.gz" \
            muster muster-agent SHA256SUMS
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.architecture }}
          path: release
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
      # These let it sign the record of where the files were built.
      id-token: write
      attestations: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: List the checksums
        run: |
          # A pre-release's packages have a tilde in their names, which GitHub would turn into a dot.
          for file in muster*; do
            if [[ $file == *"~"* ]]; then mv "$file" "${file//"~"/.}"; fi
          done
          sha256sum muster* >SHA256SUMS
      - uses: actions/attest-build-provenance@v3
        with:
          subject-path: muster*
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          options=(--verify-tag --generate-notes)
          if [[ $GITHUB_REF_NAME == *-* ]]; then options+=(--prerelease); fi
          gh release create "$GITHUB_REF_NAME" "${options[@]}" muster* SHA256SUMS
