from salt_server.cli import main

main()
