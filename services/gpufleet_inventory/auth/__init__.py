"""Authentication and authorization: tokens, and the certificate authority."""
