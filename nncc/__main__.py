from nncc.cli import main

main()
