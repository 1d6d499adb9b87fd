"""Generators that paint smoke into an outline: MEF-GAN, and the three peers of Huo et al.'s Table 1."""
