"""The Hugging Face Hub, through its own client, which is imported only once a request is made. Nothing prints."""
