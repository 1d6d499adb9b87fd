# The cameras recipe on the public service benchmark. It trains and calibrates on clear frames alone.
extends: cameras
data:
  backgrounds: [service/backgrounds, lookouts/backgrounds, lookouts/train]
  licences:
    - "HPWREN frames: CC BY-NC-SA 4.0"
    - "Frames of the Sierra Nevada resort's webcam and of Pyronear: no licence stated, so pass nothing on"
