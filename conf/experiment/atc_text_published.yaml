# @package _global_
# The setting of Dong et al. (2022), for a GPU. Set data.root to a folder with the six data sets as JSON Lines.
defaults:
  - override /data: text
  - override /model: text
  - override /aggregator: atc
clients: 18
rounds: 300
evaluate_every: 100
partition:
  holdout: 0.1
data:
  max_tokens: 384
  assign_tokens: 384
  stride: 128
  all_windows: true
  tasks:
    ag_news: {task: classification, clients: 3, max_tokens: 128}
    cnn_dailymail: {task: generation, clients: 5, target_tokens: 128, min_new_tokens: 50, max_new_tokens: 150}
    imdb: {task: classification, clients: 1, max_tokens: 128}
    msqg: {task: generation, clients: 4, target_tokens: 64, min_new_tokens: 1, max_new_tokens: 100}
    newsqa: {task: question_answering, clients: 2}
    squad: {task: question_answering, clients: 3}
model:
  beams: 5
  length_penalty: 2.0
  no_repeat_ngram: 3
aggregator:
  assign_rounds: 200
  assign_steps: 50
  assign_batch_size: 16
  assign_accumulate: 4
  groups: 5
  top_k: {ag_news: 16, cnn_dailymail: 8, imdb: 16, msqg: 8, newsqa: 16, squad: 16}
  contrast_cap: 20
  probe_size: 20000
local:
  steps: 200
  batch_size: 32
