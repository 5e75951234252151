# Differential privacy for whole clients, by clipping their deltas and adding Gaussian noise.
# It brings sampler=poisson and backbone.standardize=false, which the guarantee needs.
name: gaussian
_target_: flight.privacy.ClientDP
clip_norm: 1.0  # the largest norm of one client's delta
epsilon: 8.0  # the budget for all rounds, from which the noise follows
noise_multiplier: null  # instead of epsilon: the noise's deviation over clip_norm; 0 only clips
delta: 1.0e-5  # the chance with which the guarantee may fail; keep it well below 1 over the number of clients
accountant: rdp  # how the rounds are added up: rdp, or pld, which is tighter and slower
