"""Lets `python -m gpufleet_cli` run the command."""

from gpufleet_cli.main import main

main()
