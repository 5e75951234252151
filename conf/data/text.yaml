# Folders with train.jsonl and test.jsonl. Each file is cut into equal consecutive shards, one for each client.
name: text
root: null  # required: the folder above the tasks' folders, or the only task's folder
tasks: null  # maps each folder's name to its settings, as in `{clients: 2}`; null shares `clients` evenly among all folders
# An entry of `tasks` may set any of the following for itself, and also `task` and `folder`.
limit: null  # keep the first this many training rows
test_limit: null  # keep the first this many test rows
max_tokens: 128  # the longest input, or window of a context, in tokens
assign_tokens: null  # the longest input in ATC's Assign stage; null is max_tokens
target_tokens: 64  # the longest target trained on, in generation
stride: 64  # tokens from one window of a context to the next
all_windows: false  # train on every window, not only on one that holds the answer
