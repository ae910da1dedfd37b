# What takes too long for a pull request.
name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  chaos:
    name: ${{ matrix.suite.name }}
    strategy:
      fail-fast: false
      matrix:
        suite:
          - {name: long-tests, arguments: tests}
          - {name: versions, arguments: versions}
          - {name: faults, arguments: --minutes 45}
          - {name: backups, arguments: backups}
          - {name: changes, arguments: changes}
          - {name: simulator, arguments: sim}
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
        # The test of stored data compiles the last release from the history.
        with: {persist-credentials: false, fetch-depth: 0}
      - run: sudo sysctl fs.inotify.max_user_instances=512
      - run: rustup toolchain install
      - run: ./dev chaos ${{ matrix.suite.arguments }}
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: failures-${{ matrix.suite.name }}
          path: target/failures
          if-no-files-found: ignore
