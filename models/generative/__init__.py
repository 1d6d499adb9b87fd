"""CycleGAN, its compression, MEF-GAN, and perceptual metrics."""
