from vggnet.cli import main

main()
