"""The gRPC code that all services share: servers, channels, credentials, errors, retries and logging.

Internal.
"""
