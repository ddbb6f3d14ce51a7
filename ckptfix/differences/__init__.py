"""How two checkpoints differ. An error is a difference in their numbers; an info, one in how they are stored."""
