# Publishes the version that a tag such as v0.1.0 names. docs/releasing.md lists the variables and secrets that it needs.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

concurrency: release

defaults:
  run:
    shell: bash

env:
  IMAGE_REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
  CHART_REPOSITORY: ${{ vars.CHART_REPOSITORY }}
  OPM_IMAGE: ${{ vars.OPM_IMAGE }}
  SOURCE_URL: ${{ github.server_url }}/${{ github.repository }}
  DOWNLOAD_URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: deploy/release check

  build:
    needs: check
    strategy:
      matrix:
        include:
          - {platform: linux-amd64, runner: ubuntu-24.04}
          - {platform: linux-arm64, runner: ubuntu-24.04-arm}
          - {platform: darwin-amd64, runner: macos-15-intel}
          - {platform: darwin-arm64, runner: macos-15}
          - {platform: windows-amd64, runner: windows-2025}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      PLATFORM: ${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: |
          rustup toolchain install
          deploy/release build "$PLATFORM"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: target/release-parts
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {path: target/release-parts, merge-multiple: true}
      - name: Log in
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${IMAGE_REPOSITORY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${IMAGE_REPOSITORY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
      - run: deploy/release publish
      - name: Create the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes \
            --prerelease="$([[ $GITHUB_REF_NAME == *-* ]] && echo true || echo false)" target/release-assets/*
