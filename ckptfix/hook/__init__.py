"""The part of the training hook that needs no torch: starting it, choosing the checkpoint, and speaking.

`live/guard/` has the part that works on the models.
"""
