"""Access to the Hugging Face Hub, through its own client.

The client is imported only once a request is made. Nothing in this package prints.
"""
