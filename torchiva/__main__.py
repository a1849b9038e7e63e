from torchiva.cli import main

main()
