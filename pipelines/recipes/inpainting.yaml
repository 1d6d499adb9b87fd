# Huo et al. 2024, Table 2: the four arms, with MEF-GAN's images as the generated set.
extends: lookouts
generators: [painted]
data:
  masks: masks/train
  masks_test: masks/test
  licences:
    - "HPWREN frames, with boxes by AI For Mankind, the SmokeyNet team and Open Climate Tech: CC BY-NC-SA 4.0"
    - "Smoke masks of the FSS set, by Fu et al.: no licence stated, so pass nothing on"
synthesis: {count: 3000}
painter: {steps: 300}
presets:
  # Table 1 and all of Table 2, with narrow detectors on the default backbone.
  tables:
    compare_painters: [contextual-attention, medfe, dmfn]
    arms: [real, generated, mixed]
    detector: {steps: 400, batch: 8, averaging: 0.1}
    compare:
      yolov4: {model: yolov4, head_width: 0.125}
      efficientdet-d1: {model: efficientdet-d1}
      yolov8: {model: yolo, head_width: 0.5}
      rtdetr: {model: rtdetr-r18, head_width: 0.125}
  paper:
    painter:
      {veil: false, width: 64, blocks: [8, 4], size_px: 256, batch: 16, steps: 100000,
       learning_rate: 2.0e-4, adversarial_weight: 0.003, vgg_depth: 5}
    synthesis: {count: 13400, every_pair: true, smoke_share: 1.0, distractor_share: 0}
    solver: {fires: 9, times: 30}
    detector: {model: centernet, trunk: resnet50.a1_in1k, steps: 10000, crop_px: [640, 480]}
    compare:
      yolov4: {model: yolov4, trunk: cspdarknet53.ra_in1k}
      efficientdet-d1: {model: efficientdet-d1, trunk: efficientnet_b1.ft_in1k}
      yolov8-s: {model: yolov8s.yaml}
      rtdetr-r18: {model: rtdetr-r18, trunk: resnet18.a1_in1k, learning_rate: 2.0e-4}
