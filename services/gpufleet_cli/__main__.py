from gpufleet_cli.main import main

main()
