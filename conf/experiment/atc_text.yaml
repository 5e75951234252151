# @package _global_
# Every mechanism of Assign-Then-Contrast on four text tasks, sized for a CPU. Set data.root.
# It is too short to rank methods. For baselines with as many labelled steps, add aggregator=local rounds=6.
defaults:
  - override /data: text
  - override /model: text
  - override /aggregator: atc
clients: 6
rounds: 10
evaluate_every: 10
data:
  assign_tokens: 48
  tasks:
    ag_news: {task: classification, clients: 2, max_tokens: 64}
    squad_qg: {task: generation, clients: 2, max_tokens: 64, target_tokens: 20, max_new_tokens: 20, test_limit: 256}
    sst2: {task: classification, clients: 1, max_tokens: 64}
    xquad_en: {task: question_answering, clients: 1, max_tokens: 128}
model:
  probe_tokens: 32
aggregator:
  assign_rounds: 4
  assign_steps: 4
  assign_batch_size: 8
  objective_order: cycle
  groups: 3
  top_k: {ag_news: 4, squad_qg: 2, sst2: 4, xquad_en: 4}
  probe_size: 64
  probe_batch_size: 8
local:
  steps: 20
  batch_size: 16
  drop_last: true
  loop: lean
