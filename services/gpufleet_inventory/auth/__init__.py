"""Who may do what: tokens, and the certificate authority."""
