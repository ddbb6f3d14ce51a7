"""Files that are damaged, absent, misnamed or unsafe to load."""
