"""What every vendor needs to say which compute processes use its accelerators."""
