defaults:
  - /byzantine/ipm@_here_
