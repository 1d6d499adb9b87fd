"""Mao et al.'s classifier, and its adaptation by ADDA and CORAL."""
