"""The example scripts of diffusers, with a module for each way in which they save their weights."""
