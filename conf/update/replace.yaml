# Clients take the weights sent. Any other value below needs a self-supervised model.
name: replace
_target_: flight.rules.BYOLUpdate
encoder: online  # what the aggregate replaces: online, target, both or none; or blended in: ema, fedema
predictor: global  # global, local, dapu, ema or fedema
aggregate_encoder: online  # or target
scaler: null  # FedEMA's constant lambda
tau: null  # the autoscaler's target; 0.7 unless scaler is set
threshold: 0.4  # dapu takes the global predictor below this divergence
encoder_share: 0.0  # the client's own share under ema
predictor_share: 0.0
divergence: drift  # from the visit's start; or global: from the round's aggregate
norm: conv_mean  # or l2
selective: null  # reset clients that missed a round; null is on under fedema
