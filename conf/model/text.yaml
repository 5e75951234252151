# A BERT encoder-decoder with a head for each client's task. Needs the extra `text`.
defaults:
  - /recipe/text@_global_
  - _self_
name: text
pretrained: google/bert_uncased_L-2_H-128_A-2  # a BERT on the Hugging Face Hub, or a folder
dropout: 0.1  # the dropout rate in the heads
probe_tokens: null  # the longest item of ATC's synthetic set; null is the longest input
# An entry of data.tasks may set any of the following for itself.
answer_tokens: 30  # the longest predicted answer, in tokens
label_smoothing: 0.1  # the label smoothing of the loss in generation
beams: 1  # the beams in decoding; 1 is greedy
length_penalty: 1.0  # beams are compared by log-probability over length to this power; it needs more than one beam
no_repeat_ngram: 0  # no run of this many tokens is generated twice; 0 allows any
min_new_tokens: 1  # the fewest tokens that are generated
max_new_tokens: 64  # the most tokens that are generated
