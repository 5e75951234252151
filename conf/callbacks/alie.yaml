defaults:
  - /byzantine/alie@_here_
