#!/usr/bin/env bash
# The tables of docs/results-supervised.md: three seeds each, on Fashion-MNIST.
#
#   benchmarks/supervised_tables.sh feddyn|samplers|robust FOLDER [KEY=VALUE...]
#
# The runs go to FOLDER/<table>, each with the given settings, such as data.root=... Finished runs are skipped.
set -euo pipefail

table=${1:?name a table: feddyn, samplers or robust}
runs=${2:?name a folder for the runs}/$table
shift 2

train() {
  flight train -m seed=0,1,2 output="$runs" wandb.mode=disabled progress=false "$@" >&2
}

case $table in
  feddyn)
    train experiment=feddyn_small aggregator=fedavg,fedprox,feddyn "$@"
    flight compare "$runs" --last 10
    ;;
  samplers)
    train experiment=clustered_small sampler=uniform,md,clustered_size,clustered_similarity "$@"
    flight compare "$runs" --last 30 --digits 3 --metric test/top1 --metric sampling/weight_variance \
      --metric sampling/distinct --metric sampling/classes
    ;;
  robust)
    # 108 runs, so the MLP is smaller and a visit takes 25 steps instead of an epoch's 110.
    grid=(experiment=bulyan_small aggregator=fedavg,median,trimmed_mean,krum,multi_krum,bulyan
      'backbone.widths=[100]' local.steps=25 evaluate_every=10 "$@")
    train "${grid[@]}" byzantine=none,sign_flip,label_flip,ipm
    train "${grid[@]}" byzantine=gaussian byzantine.scale=1.0
    train "${grid[@]}" byzantine=alie byzantine.scale=1.5
    flight compare "$runs" --columns byzantine
    flight compare "$runs" --columns byzantine --metric robust/selected_faulty --last 10 \
      --where aggregator=krum,multi_krum,bulyan
    ;;
  *)
    echo "$table is no table: use feddyn, samplers or robust." >&2
    exit 2
    ;;
esac
