"""`make gpu-check`: try ckptfix on this machine's GPU, and write a report."""
