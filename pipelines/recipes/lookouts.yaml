# The four-arm study on the public lookout benchmark, with rendered smoke.
study: detection
data:
  backgrounds: lookouts/backgrounds
  train: lookouts/train
  val: lookouts/val
  test: lookouts/test
  licences:
    - "HPWREN frames, with boxes by AI For Mankind, the SmokeyNet team and Open Climate Tech: CC BY-NC-SA 4.0"
