"""The only code that patches torch, accelerate and the Trainer. The hook and verify both listen to it."""
