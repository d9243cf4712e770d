from taxastream_services.cli.main import main

main()
