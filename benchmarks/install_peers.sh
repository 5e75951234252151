#!/usr/bin/env bash
# The peers of the `bench` extra pin versions that conflict with flight's, so they go in .venv-bench.
# That environment sees everything in the one given, behind its own packages.
set -euo pipefail
python="$1"
cd "$(dirname "$0")/.."
test -x .venv-bench/bin/python || "$python" -m venv --without-pip .venv-bench
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
printf '%s\n' "$("$python" -c "$packages")" "$PWD" > "$(.venv-bench/bin/python -c "$packages")/main.pth"
peers='from importlib.metadata import requires; print(*(r.split(";")[0] for r in requires("flight") if "bench" in r))'
# shellcheck disable=SC2046
.venv-bench/bin/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts $("$python" -c "$peers")
