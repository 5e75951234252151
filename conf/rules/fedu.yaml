defaults:
  - /update/fedu@_here_
