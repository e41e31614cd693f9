#!/bin/sh
# Runs the C++ kernels' tests under the address and undefined-behaviour sanitizers (Linux, GCC).
# It builds in a temporary folder and leaves the checkout alone. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
GRADVALVE_SANITIZE=1 python setup.py -q build --build-base "$folder" --build-lib "$folder/lib" \
    egg_info --egg-base "$folder"
[ $# -gt 0 ] || set -- tests/recurrent/test_cpu_kernel.py tests/recurrent/test_rule_lists.py
compiler=${CXX:-g++}
# Python frees little at exit, so leak reports would be noise.
LD_PRELOAD="$($compiler -print-file-name=libasan.so) $($compiler -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 GRADVALVE_KERNELS=cpu PYTHONPATH="$folder/lib" \
    python -m pytest -q --capture=sys "$@"
