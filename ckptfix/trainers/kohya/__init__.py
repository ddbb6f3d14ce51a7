"""The network scripts of kohya's sd-scripts, and musubi-tuner, which began as a copy of them."""
