# A detector with history for your own cameras. Only data.backgrounds is needed; data.train, data.val
# and data.test add real smoke to learn from and to be scored on.
study: detection
detector: {history: true}
# History reveals smoke that is too small and faint to learn from single frames.
history_defaults:
  solver: {fires: 24, times: 12, wind: [0.2, 1.3], from_ignition: true}
  render: {size_px: 160, samples: 12, distractors: 16, fixed_view: true}
  synthesis:
    count: 32000
    smoke_share: 0.5
    distractor_share: 0.5
    size: [0.02, 0.3]
    brightness: [0.2, 1.35]
    thickness: [0.15, 4.0]
    clearness: [0.3, 1.0]
    hidden_share: 0.35
    contrast: 8
  threshold: {false_alarm_percent: 2}
  detector: {input_px: [768, 512], steps: 2400, smoke_share: 0.45, trunk_rate: 0.3}
