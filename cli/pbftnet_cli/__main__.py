from pbftnet_cli.main import main

main()
