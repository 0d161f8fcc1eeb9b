"""What an export runs in place of those of torch's layers that it would get wrong."""
