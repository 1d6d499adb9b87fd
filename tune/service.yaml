# How soon the detector with history alarms on real ignitions, at the recipe's rate of false alarms.
recipe: service
set: {data.val: service/val/ignitions}
trial_only: {detector.steps: 600, synthesis.count: 8000}
objective: delay
space:
  synthesis.contrast: {low: 5, high: 14}
  synthesis.distractor_share: {low: 0.2, high: 0.8}
  detector.smoke_share: {low: 0.3, high: 0.6}
  detector.learning_rate: {low: 7.0e-4, high: 3.0e-3, log: true}
  threshold.strong_margin: {low: 0.05, high: 0.3}
