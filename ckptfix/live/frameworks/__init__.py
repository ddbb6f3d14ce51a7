"""The only code that patches accelerate and the Trainer. The hook and verify both listen to it."""
