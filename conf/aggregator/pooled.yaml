# The baseline for model=multitask and model=text: one model trains on all the clients' data of each task.
name: pooled
_target_: flight.config.multitask.Pooled
