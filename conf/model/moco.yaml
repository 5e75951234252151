# MoCo's first version, with a linear projector and a constant learning rate.
defaults:
  - moco_v2
  - /recipe/constant_rate@_global_
  - _self_
name: moco
projector: linear
temperature: 0.07
