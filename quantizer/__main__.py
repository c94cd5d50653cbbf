from quantizer._cli import main

main()
