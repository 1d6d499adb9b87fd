# The most accurate tile classifier: a neck on frozen DINOv2, trained on smoke composited on the real backgrounds.
study: classification
data:
  backgrounds: lookouts/backgrounds
  train: tiles/train
  val: tiles/val
  test: tiles/test
  extra: {fog: photos/fog, smoke_photos: photos/smoke}
  licences:
    - "HPWREN frames, with boxes by AI For Mankind: CC BY-NC-SA 4.0"
synthesis: {count: 900, smoke_share: 1.0}
