"""The defects that only kohya and musubi-tuner have."""
