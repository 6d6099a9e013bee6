"""Lets a caller reach running work: its shell, its ports and its files."""
