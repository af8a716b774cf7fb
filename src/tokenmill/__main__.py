from tokenmill.cli.main import main

main()
