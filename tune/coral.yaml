# CORAL's weight and ramp, and ADDA's two learning rates. Trials are compared on the labels of the val split;
# adaptation itself uses no labels.
recipe: adaptation
set: {arms: [adda+coral]}
objective: CD
trials: 8
space:
  adaptation.coral_peak: {low: 0.01, high: 10, log: true}
  adaptation.coral_ramp: {low: 0.1, high: 1.0}
  adaptation.encoder_rate: {low: 1.0e-5, high: 3.0e-4, log: true}
  adaptation.discriminator_rate: {low: 1.0e-4, high: 3.0e-3, log: true}
