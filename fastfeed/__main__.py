from fastfeed.cli import main

main()
