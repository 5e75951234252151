defaults:
  - /update/fedema@_here_
