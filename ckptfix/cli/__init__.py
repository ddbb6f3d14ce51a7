"""The command line, which reads options and words the reports. It holds no logic."""
