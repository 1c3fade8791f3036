from endo_nav.cli.main import main

main()
