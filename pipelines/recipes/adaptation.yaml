# Mao et al. 2021, Table 4: a fine-tuned ResNet, trained on smoke in rendered wildland, then adapted to real tiles.
extends: classifier
wildland: {sites: 24, frames: 2}
synthesis: {count: 600, smoke_share: 0.75}
domains: {source_on: wildland, synthetic_clear_share: 0.5}
translation: {confined: false, compressed: false}
cyclegan: {steps: 400}
classifier:
  {trunk: resnet18.a1_in1k, frozen: false, feature_level: 3, size_px: 160, steps: 250, batch: 16, learning_rate: 1.0e-3}
adaptation:
  {steps: 40, batch: 24, encoder_rate: 4.0e-5, discriminator_rate: 1.0e-3, target_statistics: true, guard: false}
presets:
  paper:
    wildland: {sites: 500, frames: 3, size_px: [256, 256]}
    solver: {fires: 250}
    synthesis: {count: 2000, smoke_share: 1.0, size: [0.3, 0.9], distractor_share: 0}
    domains: {synthetic_clear_share: 0, source_tiles: 5000, target_tiles: 10000}
    translation: {target: smoke, compressed: true}
    # 200 epochs of 2,000 images.
    cyclegan:
      {width: 64, blocks: 9, residual: false, size_px: 256, batch: 1, steps: 400000,
       learning_rate: 2.0e-4, least_squares: false, identity_weight: 0}
    compression:
      {width: 32, batch: 1, steps: 400000, learning_rate: 2.0e-4, budget_gmacs: 2.4, candidates: 100, images: 1000}
    # 100 and 200 epochs of 10,000 images. The paper gives no batch size.
    classifier:
      {trunk: resnet50.a1_in1k, feature_level: null, size_px: 256, batch: 32, steps: 31250, learning_rate: 1.0e-4}
    adaptation:
      {batch: 32, steps: 62500, encoder_rate: 1.0e-5, discriminator_rate: 1.0e-4, target_statistics: false}
