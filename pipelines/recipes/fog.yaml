# Mao et al. 2021, Table 5: the classifier, trained against rendered weather and real fog, and scored on fog.
extends: classifier
arms: [source, target]
data:
  backgrounds: [lookouts/backgrounds, service/backgrounds]
  extra:
    val_fog_windows: service/val/fog
    fog_windows: service/test/fog
  licences:
    - "HPWREN frames, with boxes by AI For Mankind: CC BY-NC-SA 4.0"
    - "Frames of the Sierra Nevada resort's webcam and of Pyronear: no licence stated, so pass nothing on"
synthesis: {count: 1500, smoke_share: 0.6, weather: true, distractor_share: 0.5, size: [0.05, 0.7]}
domains: {synthetic_clear_share: 0.6, zoom: [0.5, 1.2], windowed: [val_fog_windows, fog_windows]}
