"""What `explain` knows: error messages in `messages.yaml`, and findings in their rules and in `codes.yaml`."""
