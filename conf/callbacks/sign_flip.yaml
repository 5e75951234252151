defaults:
  - /byzantine/sign_flip@_here_
