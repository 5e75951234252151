defaults:
  - /byzantine/gaussian@_here_
