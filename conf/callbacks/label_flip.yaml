defaults:
  - /byzantine/label_flip@_here_
