name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: sudo sysctl fs.inotify.max_user_instances=512
      - run: rustup toolchain install
      - run: .ci/run
      - if: failure()
        uses: actions/upload-artifact@v4
        with: {name: failures, path: target/failures, if-no-files-found: ignore}
