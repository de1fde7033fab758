from jquant.cli import main

main()
