"""The scheduler, the gradient scaler, the RNG state, and files that are from different saves."""
