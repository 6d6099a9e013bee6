"""The fleet's history: derived from each change, stored with it, and then read, watched and sent."""
