from fedcip.cli import main

main()
