#!/bin/bash
# run.sh SECONDS TARGET...: rebuilds the targets with clang and libFuzzer under ./fuzzing, and runs
# each. `make fuzz` calls it. Corpora and the inputs that failed stay in that directory.
set -eu

source_dir=$(cd "$(dirname "$0")/../.." && pwd)
seconds=$1
shift
export UCX_NET_DEVICES=lo MAKEFLAGS=

mkdir -p fuzzing
cd fuzzing
[[ -f Makefile ]] || "$source_dir/configure" --quiet --enable-sanitizer=address,undefined \
    CC=clang CXX=clang++ CFLAGS='-O1 -g -fsanitize=fuzzer-no-link'
make -s -j"$(nproc)" FUZZ_ENGINE=-fsanitize=fuzzer "$@"

for target; do
    corpus=corpus/${target##*/}
    mkdir -p "$corpus"
    "../$target" --write-seeds "$corpus"
    echo "== $target"
    "$target" -max_total_time="$seconds" -timeout=10 -max_len=65536 -verbosity=0 -print_final_stats=1 \
        -print_funcs=0 -artifact_prefix="${target##*/}-" "$corpus"
done
