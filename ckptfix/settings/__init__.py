"""What `set` changes in a run, a file per setting. Each adds its edits to one draft. Nothing writes."""
