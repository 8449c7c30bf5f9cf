from mqrig.cli import main

main()
