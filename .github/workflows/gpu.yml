# Self-hosted runners must never run a fork's code, so no pull request starts this.
# A fork can edit workflows too: also limit the runner group to this file on main.
name: gpu

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gpu:
    # Set this repository variable once there is a runner, or the job waits for one.
    if: vars.HAS_GPU_RUNNER == 'true' && github.ref == 'refs/heads/main'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        job: [first, torch, jax, cross-backend, bench]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The runner's own Python has the frameworks and the test dependencies.
      - run: python gpu.py fetch --python "$(python -c 'import platform; print(platform.python_version())')"
      - run: python gpu.py ${{ matrix.job }}
      - if: always() && matrix.job == 'first'
        uses: actions/upload-artifact@v4
        with:
          name: first
          path: build/first
