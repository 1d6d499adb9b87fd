# The generator's settings, compared by how well a detector trained only on its frames detects real fires.
recipe: lookouts
set: {arms: [generated]}
trial_only: {detector.steps: 200, synthesis.count: 1200}
space:
  synthesis.size: [[0.035, 0.48], [0.025, 0.25], [0.06, 0.6]]
  synthesis.brightness: [[0.28, 1.6], [0.5, 1.2], [0.15, 2.2]]
  synthesis.thickness: [[0.4, 3.0], [0.2, 1.0], [1.0, 5.0]]
  synthesis.contrast: {low: 6, high: 20}
  synthesis.hidden_share: {low: 0.1, high: 0.8}
  synthesis.distractor_share: {low: 0.0, high: 0.6}
