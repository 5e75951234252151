# Clients take the weights sent. Any other value below needs a self-supervised model.
name: replace
_target_: flight.rules.BYOLUpdate
encoder: online  # what the aggregated encoder replaces: online, target, both or none; ema and fedema blend it into online
predictor: global  # the predictor that a client trains on: global, local, dapu (by threshold), or a blend under ema and fedema
aggregate_encoder: online  # the encoder that clients take from the server, and that is scored: online or target
scaler: null  # FedEMA's constant lambda: a client keeps min(lambda * divergence, 1) of its own weights
tau: null  # instead of scaler, a client's lambda is this over its first divergence; null is 0.7 unless scaler is set
threshold: 0.4  # dapu takes the global predictor below this divergence
encoder_share: 0.0  # the share of its own encoder that a client keeps under ema
predictor_share: 0.0  # the share of its own predictor that a client keeps under ema
divergence: drift  # what a trained encoder is compared with: drift (the visit's start) or global (the round's aggregate)
norm: conv_mean  # how divergence is measured: conv_mean (the mean norm of the main kernels) or l2 (over all parameters)
selective: null  # reset clients that missed a round; null is on under fedema
