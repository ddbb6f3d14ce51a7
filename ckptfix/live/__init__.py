"""The only code that imports torch: real models, loaded as the training scripts load them."""
