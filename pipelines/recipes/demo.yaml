# The whole flow, small, on rendered landscapes.
study: detection
data: {rendered: true}
wildland: {frames: 3, size_px: [384, 288]}
solver: {fires: 6, times: 5, particles: 80000, refine: 2}
render: {size_px: 128, samples: 8, distractors: 4}
synthesis: {count: 400, size: [0.08, 0.4], contrast: 14}
detector: {history: true, input_px: [384, 288], crop_px: [128, 96], steps: 160, batch: 12}
threshold: {held_out: 0.34}
# These frames are half as wide as the input of `cameras`, so this is the default size in pixels.
check: {frames: 72, fires: 2, size: [0.08, 0.24]}
history_defaults:
  wildland: {sites: 6}
  solver: {from_ignition: true}
  render: {fixed_view: true}
  synthesis: {smoke_share: 0.55, distractor_share: 0.5}
