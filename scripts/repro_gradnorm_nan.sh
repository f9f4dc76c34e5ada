#!/usr/bin/env bash
# Reproduces "grad norm: nan" with no loss and both counters at 0, then trains again with the patch.
# Usage: repro_gradnorm_nan.sh [--megatron CHECKOUT] [--out DIR]
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"

"$user_python" "$root/repro/compare.py" --check-arguments "$@"
real_fork=false
for word in "$@"; do
    case $word in
        -h | --help) exit ;;
        --megatron | --megatron=*) real_fork=true ;;
    esac
done

open_environment
if $real_fork; then
    pip_install "${rig_packages[@]}"
fi
exec "$python" "$root/repro/compare.py" "$@"
