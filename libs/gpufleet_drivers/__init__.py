"""What a driver can run, and which drivers stand out."""
