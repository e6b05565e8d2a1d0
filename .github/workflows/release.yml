name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    strategy:
      matrix:
        platform: ["", win_amd64, linux_aarch64] # the first is this machine's
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install --yes g++-aarch64-linux-gnu
        if: matrix.platform == 'linux_aarch64'
      - run: pip install auditwheel build patchelf wheel
      - run: ./build_release.sh ${{ matrix.platform }}
      - name: The wheel is at most 45 MB
        run: test "$(stat -c %s dist/*.whl)" -le 45000000
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform || 'linux_x86_64' }}
          path: dist/

  try-without-vulkan-or-openmp:
    needs: build
    strategy:
      matrix:
        include:
          - { platform: linux_x86_64, runner: ubuntu-latest }
          - { platform: linux_aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    container: python:3.11-slim-bookworm
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist/
      - run: pip install "$(echo dist/*.whl)[examples]"
      - run: ggml-py devices && python examples/rank_sentences.py

  try-on-windows:
    needs: build
    runs-on: windows-latest
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: win_amd64
          path: dist/
      - run: pip install "$(echo dist/*.whl)[examples]"
      - run: ggml-py devices && python examples/rank_sentences.py
