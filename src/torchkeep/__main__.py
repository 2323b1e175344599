from torchkeep.cli.app import main

main()
