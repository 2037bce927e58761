from fogorch.cli.main import main

main()
