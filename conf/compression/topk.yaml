name: topk
_target_: flight.compression.TopK
fraction: 0.01  # the share of the delta's entries that is sent
error_feedback: true  # add what was not sent to the client's next delta
