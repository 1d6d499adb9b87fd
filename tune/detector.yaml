# The detector's settings.
recipe: lookouts
set: {arms: [mixed]}
trial_only: {detector.steps: 200}
space:
  detector.learning_rate: {low: 5.0e-4, high: 4.0e-3, log: true}
  detector.input_px: [[640, 480], [512, 384]]
  detector.model: [centernet, yolo]
  detector.synthetic_share: {low: 0.3, high: 0.9}
  detector.augmentation: {low: 0.4, high: 1.6}
